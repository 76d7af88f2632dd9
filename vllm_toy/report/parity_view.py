"""What `vllm-toy parity` says: each case's time, its errors over their budgets, and its verdict."""

from collections.abc import Iterator, Sequence

import torch

from vllm_toy.compare.parity_suite import CaseResult
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.view import JsonObject, Lines, ResultView, Table, TerminalBlock, View
from vllm_toy.results.report import Outcome, Report
from vllm_toy.results.skipped import Reason

_COLUMNS = ("case", ">ms", ">RoPE error/budget", ">attention error/budget", "verdict")


class ParityView(View):
    """The results of the parity suite. There are no `cases` if the device is absent."""

    def __init__(self, report: Report, outcome: Outcome, cases: Sequence[CaseResult]) -> None:
        super().__init__(report, outcome)
        self._cases = cases

    @property
    def finding(self) -> str:
        if not self._cases:
            return ""
        passed = sum(case.verdict == Verdict.ROUNDING for case in self._cases)
        device = self.report.device.partition(" ")[0]
        return f"{passed} of {len(self._cases)} cases are within rounding on {device}."

    @property
    def covered(self) -> str:
        if not self._cases:
            return "Checked: nothing."
        return f"Checked: vllm_toy's own RoPE and attention, in {len(self._cases)} seeded cases."

    def blocks(self) -> Iterator[TerminalBlock]:
        if not self._cases:  # The command has said why on standard error.
            return
        yield Lines(f"{self.report.device}, torch {torch.__version__}", "")
        yield Table(_COLUMNS, [_row(case) for case in self._cases])
        for case in self._cases:
            if case.error:
                yield Lines("", f"{case.name} raised {case.error}", verdict=case.verdict)
            for op, finding in case.findings.items():
                if finding.verdict != Verdict.ROUNDING:
                    yield Lines("", f"{case.name}, {op}", verdict=finding.verdict)
                    yield Lines(*str(finding).split("\n"))
        yield from self.ending()

    def fields(self) -> JsonObject:
        cases = [{**vars(case), "verdict": case.verdict} for case in self._cases]
        fields: JsonObject = {"device": self.report.device, "cases": cases}
        if absent := self.report.skipped_for(Reason.NO_DEVICE):
            fields["reason"] = absent[0].why
        return fields

    def results(self) -> Iterator[ResultView]:
        for case in self._cases:
            causes = [cause for finding in case.findings.values() for cause in finding.causes]
            lines = [line for op, x in case.findings.items() for line in f"{op}: {x}".split("\n")]
            yield ResultView(case.name, case.verdict, case.error or ", ".join(causes), lines)


def _row(case: CaseResult) -> list[object]:
    if case.error:
        return [case.name, "", "", "", case.verdict]
    ratios = [f"{finding.budget_ratio:.3g}" for finding in case.findings.values()]
    return [case.name, f"{case.seconds * 1000:.2f}", *ratios, case.verdict]
