"""`vllm-toy parity`."""

import argparse
import sys

import torch

from vllm_toy.cli.output import outcome_of, present, progress
from vllm_toy.compare import parity_suite
from vllm_toy.compare.parity_cases import CASES
from vllm_toy.oracle.finding import Finding
from vllm_toy.report.parity_view import ParityView
from vllm_toy.results.report import PartResult, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import printable


def _best_device() -> str:
    return next(name for name in ("hpu", "cuda", "cpu") if parity_suite.why_absent(name) is None)


def _run_cases(device: torch.device, save: str | None) -> list[parity_suite.CaseResult]:
    recorder = None if save is None else parity_suite.recorder_for(save, device, CASES)
    results = []
    with progress("Running cases") as update:
        for case in CASES:
            results.append(parity_suite.run_case(case, device, recorder))
            update(len(results), len(CASES))
    return results


def run(args: argparse.Namespace) -> int:
    name = args.device or _best_device()
    reason = parity_suite.why_absent(name)
    if reason is not None:
        print(f"vllm-toy: nothing was checked: {printable(reason)}", file=sys.stderr)
        results = []
        left_out = [reason]
    else:
        results = _run_cases(torch.device(name), args.save)
        sample = f"attention beyond a sample of {parity_suite.CHECKED_ROWS:,} rows in each case"
        left_out = [sample, "vLLM's kernels, or any model"]
    report = Report(
        parts=tuple(PartResult(x.name, "case", Finding(x.verdict)) for x in results),
        unchecked=tuple(Skipped(Reason.OUT_OF_SCOPE, what) for what in left_out),
    )
    return present(ParityView(report, outcome_of(report, args), name, results), args).exit_code
