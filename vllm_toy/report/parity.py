"""Shows the results of the parity suite, in the terminal, as JSON and as JUnit cases."""

from collections.abc import Sequence

import torch

from vllm_toy.compare.parity_suite import CHECKED_ROWS, CaseResult, describe
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import junit
from vllm_toy.report.json_output import JsonObject
from vllm_toy.report.view import Statement
from vllm_toy.report.terminal import print_statement, say, table
from vllm_toy.results.report import Outcome

_COLUMNS = ("case", ">ms", ">RoPE error/budget", ">attention error/budget", "verdict")


def parity_statement(
    device: torch.device, results: Sequence[CaseResult], outcome: Outcome
) -> Statement:
    passed = sum(result.verdict == Verdict.ROUNDING for result in results)
    return Statement(
        outcome,
        finding=f"{passed} of {len(results)} cases are within rounding on {device.type}.",
        covered=f"Checked: vllm_toy's own RoPE and attention, in {len(results)} seeded cases.",
        left_out=[
            f"Not checked: attention beyond a sample of {CHECKED_ROWS:,} rows in each case.",
            "Not checked: vLLM's kernels, or any model.",
        ],
    )


def parity_json(
    device: torch.device, results: Sequence[CaseResult], statement: Statement
) -> JsonObject:
    cases = [{**vars(result), "verdict": result.verdict} for result in results]
    return {**statement.as_json(), "device": describe(device), "cases": cases}


def parity_case(result: CaseResult) -> junit.Case:
    causes = [cause for finding in result.findings.values() for cause in finding.causes]
    details = []
    for stage, finding in result.findings.items():
        details += f"{stage}: {finding}".split("\n")
    return junit.Case(result.name, result.verdict, result.error or ", ".join(causes), details)


def print_parity(device: torch.device, results: Sequence[CaseResult], statement: Statement) -> None:
    say(f"{describe(device)}, torch {torch.__version__}", "")
    table(_COLUMNS, [_row(result) for result in results])
    for result in results:
        _print_failures(result)
    print_statement(statement)


def _row(result: CaseResult) -> list[object]:
    if result.error:
        return [result.name, "", "", "", result.verdict]
    ratios = [f"{finding.budget_ratio:.3g}" for finding in result.findings.values()]
    return [result.name, f"{result.seconds * 1000:.2f}", *ratios, result.verdict]


def _print_failures(result: CaseResult) -> None:
    if result.error:
        say("", f"{result.name} raised {result.error}", verdict=result.verdict)
    for stage, finding in result.findings.items():
        if finding.verdict != Verdict.ROUNDING:
            say("", f"{result.name}, {stage}", verdict=finding.verdict)
            say(*str(finding).split("\n"))
