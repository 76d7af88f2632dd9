"""Shows the results of the parity suite, in the terminal and as JSON."""

from collections.abc import Sequence

import torch

from vllm_toy.compare.suite.runner import Result, describe
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.json_output import JsonObject
from vllm_toy.report.terminal import say, table

_COLUMNS = ("case", ">ms", ">RoPE error/budget", ">attention error/budget", "verdict")


def parity_json(device: torch.device, results: Sequence[Result], verdict: Verdict) -> JsonObject:
    cases = [{**vars(result), "verdict": result.verdict} for result in results]
    return {"verdict": verdict, "device": describe(device), "cases": cases}


def print_parity(device: torch.device, results: Sequence[Result], verdict: Verdict) -> None:
    say(f"{describe(device)}, torch {torch.__version__}", "")
    table(_COLUMNS, [_row(result) for result in results])
    for result in results:
        _print_failures(result)
    passed = sum(result.verdict == Verdict.ROUNDING for result in results)
    headline = f"{passed} of {len(results)} cases are within rounding on {device.type}."
    say("", f"{verdict}: {headline}", verdict=verdict)


def _row(result: Result) -> list[object]:
    if result.error:
        return [result.name, "", "", "", result.verdict]
    ratios = [f"{finding.budget_ratio:.3g}" for finding in result.findings.values()]
    return [result.name, f"{result.seconds * 1000:.2f}", *ratios, result.verdict]


def _print_failures(result: Result) -> None:
    if result.error:
        say("", f"{result.name} raised {result.error}", verdict=result.verdict)
    for stage, finding in result.findings.items():
        if finding.verdict != Verdict.ROUNDING:
            say("", f"{result.name}, {stage}", verdict=finding.verdict)
            say(*str(finding).split("\n"))
