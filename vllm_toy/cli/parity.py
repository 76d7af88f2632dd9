"""`vllm-toy parity`: runs this package's ops on a device, and judges every result."""

import argparse
import sys

import torch

from vllm_toy.cli.output import outcome_of, present, progress
from vllm_toy.compare import parity_suite
from vllm_toy.compare.parity_cases import CASES
from vllm_toy.report.parity_view import ParityView
from vllm_toy.results.report import Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import printable


def run(args: argparse.Namespace) -> int:
    name = args.device or _best_device()
    if why := parity_suite.why_absent(name):
        print(f"vllm-toy: nothing was checked: {printable(why)}", file=sys.stderr)
        results = []
        report = Report(device=name, unchecked=(Skipped(Reason.NO_DEVICE, "every case", why),))
    else:
        device = torch.device(name)
        results = _run_cases(device, args.save)
        report = parity_suite.parity_report(device, results)
    return present(ParityView(report, outcome_of(report, args), results), args).exit_code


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
