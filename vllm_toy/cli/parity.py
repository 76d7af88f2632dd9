"""`vllm-toy parity`."""

import argparse
import sys

import torch

from vllm_toy.cli.output import outcome_of, print_json, progress, write_junit
from vllm_toy.compare import parity_suite
from vllm_toy.compare.parity_cases import CASES
from vllm_toy.oracle.finding import Finding
from vllm_toy.report.parity import parity_case, parity_json, parity_statement, print_parity
from vllm_toy.report.view import Statement
from vllm_toy.results.report import PartResult, Report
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
        outcome = outcome_of(Report(), args)
        print(f"vllm-toy: nothing was checked: {printable(reason)}", file=sys.stderr)
        statement = Statement(outcome, "", "Checked: nothing.", [f"Not checked: {reason}."])
        write_junit(args, [], statement)
        if args.json:
            print_json({**statement.as_json(), "device": name, "reason": reason, "cases": []})
        return outcome.exit_code

    device = torch.device(name)
    results = _run_cases(device, args.save)
    outcome = outcome_of(
        Report(parts=tuple(PartResult(x.name, "case", Finding(x.verdict)) for x in results)), args
    )
    statement = parity_statement(device, results, outcome)
    write_junit(args, map(parity_case, results), statement)
    if args.json:
        print_json(parity_json(device, results, statement))
    else:
        print_parity(device, results, statement)
    return outcome.exit_code
