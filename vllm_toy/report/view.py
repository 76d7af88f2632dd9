"""A verdict with what it rests on. The terminal, the JSON, the XML and the page all show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_toy.results.report import ExitCode, Outcome


@dataclass(frozen=True)
class Statement:
    outcome: Outcome
    finding: str  # What was found, in a sentence or two. Empty if too little was checked to say.
    covered: str  # What was checked.
    left_out: Sequence[str]  # What was not, and why.

    @property
    def headline(self) -> str:
        if self.outcome.exit_code != ExitCode.UNCHECKED:
            return self.finding
        return " ".join([self.finding, *self.outcome.shortfalls, "This is not a pass."]).strip()

    @property
    def scope(self) -> list[str]:
        return [self.covered, *self.left_out]

    def as_json(self) -> dict[str, object]:
        """The fields that every command's JSON starts with."""
        return {
            "verdict": self.outcome.verdict,
            "exit_code": self.outcome.exit_code,
            "summary": self.headline,
            "covered": self.covered,
            "left_out": self.left_out,
            "shortfalls": self.outcome.shortfalls,
        }
