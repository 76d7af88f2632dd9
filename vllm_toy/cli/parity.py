"""`vllm-toy parity`."""

import argparse
import sys

import torch

from vllm_toy.cli.outcome import exit_code, print_json, progress
from vllm_toy.compare.suite import runner
from vllm_toy.compare.suite.cases import CASES
from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.report.terminal import say, table
from vllm_toy.text import printable


def _print(device: str, results: list[runner.Result]) -> None:
    say(f"{device}, torch {torch.__version__}", "")
    rows = []
    for result in results:
        ratios = [f"{finding.budget_ratio:.3g}" for finding in result.findings.values()] or ["", ""]
        time = "" if result.error else f"{result.seconds * 1000:.2f}"
        rows.append([result.name, time, *ratios, result.verdict])
    table(("case", ">ms", ">RoPE error/budget", ">attention error/budget", "verdict"), rows)
    for result in results:
        if result.error:
            say("", f"{result.name} raised {result.error}", verdict=Verdict.BUG)
        for stage, finding in result.findings.items():
            if finding.verdict != Verdict.ROUNDING:
                say("", f"{result.name}, {stage}", verdict=finding.verdict)
                say(*str(finding).split("\n"))


def run(args: argparse.Namespace) -> int:
    name = args.device or next(
        name for name in ("hpu", "cuda", "cpu") if runner.why_absent(name) is None
    )
    if (reason := runner.why_absent(name)) is not None:
        print(f"vllm-toy: nothing was checked: {printable(reason)}", file=sys.stderr)
        if args.json:
            print_json(
                {"verdict": Verdict.UNCHECKED, "device": name, "reason": reason, "cases": []}
            )
        return exit_code(Verdict.UNCHECKED, args)
    device, results = torch.device(name), []
    recorder = None if args.save is None else runner.recorder_for(args.save, device)
    with progress("Running cases") as update:
        for case in CASES:
            results.append(runner.run_case(case, device, recorder))
            update(len(results), len(CASES))
    verdict = worst_of(result.verdict for result in results)
    if args.json:
        cases = [{**vars(result), "verdict": result.verdict} for result in results]
        print_json({"verdict": verdict, "device": runner.describe(device), "cases": cases})
    else:
        _print(runner.describe(device), results)
        passed = sum(result.verdict == Verdict.ROUNDING for result in results)
        say(
            "",
            f"{verdict}: {passed} of {len(results)} cases are within rounding on {name}.",
            verdict=verdict,
        )
    return exit_code(verdict, args)
