"""What `vllm-toy check` says of the finding on a single call or case."""

from collections.abc import Iterator

from vllm_toy.report.json_output import finding_fields
from vllm_toy.report.view import JsonObject, Lines, ResultView, View
from vllm_toy.report.wording import finding_lines
from vllm_toy.results.report import Outcome, Report


class CheckView(View):
    def __init__(self, report: Report, outcome: Outcome, covered: str) -> None:
        """Show a report whose one part is the call. `covered` says what that was."""
        super().__init__(report, outcome)
        (self._call,) = report.parts
        self._covered = covered

    @property
    def finding(self) -> str:
        return finding_lines(self._call.finding)[0]

    @property
    def covered(self) -> str:
        return self._covered

    def blocks(self) -> Iterator[Lines]:
        headline, *details = str(self._call.finding).split("\n")
        said = {line.strip() for line in details}
        yield Lines(headline, verdict=self._call.verdict)
        yield Lines(*details, *(line for line in self.scope if line not in said))

    def fields(self) -> JsonObject:
        return finding_fields(self._call.finding) | {"verdict": self.outcome.verdict}

    def results(self) -> Iterator[ResultView]:
        headline, *details = finding_lines(self._call.finding)
        yield ResultView(self._call.name, self._call.verdict, headline, details)
