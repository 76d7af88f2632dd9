"""Shows the results of the parity suite, in the terminal, as JSON and as JUnit cases."""

from collections.abc import Iterator, Sequence

import torch

from vllm_toy.compare.parity_suite import CaseResult, describe
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.view import JsonObject, Lines, ResultView, Table, TerminalBlock, View
from vllm_toy.results.report import Outcome, Report

_COLUMNS = ("case", ">ms", ">RoPE error/budget", ">attention error/budget", "verdict")


class ParityView(View):
    def __init__(
        self, report: Report, outcome: Outcome, device: str, results: Sequence[CaseResult]
    ) -> None:
        super().__init__(report, outcome)
        self._device = device
        self._results = results

    @property
    def finding(self) -> str:
        passed = sum(result.verdict == Verdict.ROUNDING for result in self._results)
        text = f"{passed} of {len(self._results)} cases are within rounding on {self._device}."
        return text if self._results else ""

    @property
    def covered(self) -> str:
        text = f"Checked: vllm_toy's own RoPE and attention, in {len(self._results)} seeded cases."
        return text if self._results else "Checked: nothing."

    def blocks(self) -> Iterator[TerminalBlock]:
        if not self._results:
            return
        yield Lines(f"{describe(torch.device(self._device))}, torch {torch.__version__}", "")
        yield Table(_COLUMNS, [_row(result) for result in self._results])
        for result in self._results:
            if result.error:
                yield Lines("", f"{result.name} raised {result.error}", verdict=result.verdict)
            for stage, finding in result.findings.items():
                if finding.verdict != Verdict.ROUNDING:
                    yield Lines("", f"{result.name}, {stage}", verdict=finding.verdict)
                    yield Lines(*str(finding).split("\n"))
        yield from self.ending()

    def fields(self) -> JsonObject:
        if not self._results:
            return {"device": self._device, "reason": self.report.unchecked[0].what, "cases": []}
        cases = [{**vars(result), "verdict": result.verdict} for result in self._results]
        return {"device": describe(torch.device(self._device)), "cases": cases}

    def results(self) -> Iterator[ResultView]:
        return map(parity_case, self._results)


def parity_case(result: CaseResult) -> ResultView:
    causes = [cause for finding in result.findings.values() for cause in finding.causes]
    details = []
    for stage, finding in result.findings.items():
        details += f"{stage}: {finding}".split("\n")
    return ResultView(result.name, result.verdict, result.error or ", ".join(causes), details)


def _row(result: CaseResult) -> list[object]:
    if result.error:
        return [result.name, "", "", "", result.verdict]
    ratios = [f"{finding.budget_ratio:.3g}" for finding in result.findings.values()]
    return [result.name, f"{result.seconds * 1000:.2f}", *ratios, result.verdict]
