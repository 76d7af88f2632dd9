"""`View`: a report and its outcome in words, as every renderer takes them."""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.report import ExitCode, Outcome, PartResult, Report
from vllm_toy.results.skipped import Skipped
from vllm_toy.text import listed

JsonObject = dict[str, object]


class Command(NamedTuple):
    """A command line to offer. A page gives it a block with a copy button."""

    purpose: str
    line: str

    def __str__(self) -> str:
        return f"{self.purpose} {self.line}"


@dataclass(frozen=True, eq=False)
class ResultView:
    """One layer, part or case in words: a test case in JUnit, and a cell of a page's picture."""

    name: str
    verdict: Verdict
    message: str = ""  # One line. For `unchecked`, the reason.
    lines: Sequence[str] = ()  # The details.
    kind: str = ""
    layer: str | None = None
    commands: Sequence[Command] = ()


class Lines:
    """Lines for the terminal, in a verdict's colour if one is given."""

    def __init__(self, *lines: object, verdict: Verdict | None = None) -> None:
        self.lines = lines
        self.verdict = verdict

    @classmethod
    def indented(cls, lines: Iterable[object]) -> "Lines":
        return cls(*(f"  {line}" for line in lines))


class Table(NamedTuple):
    header: Sequence[str]  # A name that starts with ">" makes its column right-aligned.
    rows: Sequence[Sequence[object]]


class PartGrid(NamedTuple):
    """A model in the terminal, with a character for each part."""

    parts: Sequence[PartResult]


TerminalBlock = Lines | Table | PartGrid


class Meter(NamedTuple):
    """How much of something was checked. A page shows it beside the verdict."""

    label: str
    done: int
    total: int
    unit: str


class PageContent(NamedTuple):
    template: str  # A file in `assets/` that extends `base.html`.
    titles: Sequence[str]  # What was run.
    meters: Sequence[Meter]
    values: Mapping[str, object]  # The template's own variables.


class View(abc.ABC):
    """What one command says of its report. A view prints nothing and decides nothing."""

    def __init__(self, report: Report, outcome: Outcome) -> None:
        self.report = report
        self.outcome = outcome

    @property
    @abc.abstractmethod
    def finding(self) -> str:
        """What was found, in a sentence or two. Empty if too little was checked to say."""

    @property
    @abc.abstractmethod
    def covered(self) -> str:
        """What was checked."""

    @property
    def left_out(self) -> list[str]:
        """What was not checked and why, and then the report's notes."""
        return [*self.skipped_lines(), *self.report.notes]

    @abc.abstractmethod
    def blocks(self) -> Iterable[TerminalBlock]:
        """All that the terminal shows."""

    @abc.abstractmethod
    def fields(self) -> JsonObject:
        """The keys that this command adds to the JSON of every command."""

    @abc.abstractmethod
    def results(self) -> Iterable[ResultView]:
        """Everything that has a verdict of its own."""

    def page(self) -> PageContent | None:
        """The content of the HTML page, if the command has one."""
        return None

    @property
    def headline(self) -> str:
        if self.outcome.exit_code != ExitCode.UNCHECKED:
            return self.finding
        return " ".join([self.finding, *self.outcome.shortfalls, "This is not a pass."]).strip()

    @property
    def scope(self) -> list[str]:
        return [self.covered, *self.left_out]

    def skipped_lines(self) -> list[str]:
        """Word what was skipped, less what the headline says. Like reasons share a line."""
        groups: dict[Skipped | str, list[Skipped]] = {}
        for each in dict.fromkeys(self.report.unchecked):
            groups.setdefault(each if each.has_own_words else each.why, []).append(each)
        said = self.outcome.shortfalls if self.outcome.exit_code == ExitCode.UNCHECKED else ()
        lines = [
            replace(group[0], what=listed([x.what for x in group])).sentence
            for group in groups.values()
        ]
        return [line for line in lines if line not in said]

    def verdict_line(self) -> Lines:
        return Lines(f"{self.outcome.verdict}: {self.headline}", verdict=self.outcome.verdict)

    def ending(self) -> Iterator[Lines]:
        """The scope and then the verdict, with which most commands end."""
        yield Lines("", *self.scope, "")
        yield self.verdict_line()
