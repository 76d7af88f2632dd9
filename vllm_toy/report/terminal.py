"""Prints reports. Whatever comes from a trace goes through `printable`, and never as markup."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import part_wording, summary_wording, wording
from vllm_toy.report.view import Statement
from vllm_toy.results.summary import LayerSummary, Summary
from vllm_toy.results.totals import FailureGroup
from vllm_toy.results.whole_model import PartSummary
from vllm_toy.text import printable
from vllm_toy.trace.schema import Record

STYLES = {
    Verdict.UNCHECKED: "dim",
    Verdict.ROUNDING: "green",
    Verdict.PRECISION_LOSS: "yellow",
    Verdict.BUG: "bold red",
}
_COLUMNS = ("layer", ">checks", ">heads", "covered", ">error/budget", "verdict", "causes, health")
_PART_COLUMNS = ("parts", ">checked", ">checks", ">rows", ">error/limit", "verdict", "causes")
_EXAMPLES = 5


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no edge to fold at.
    return console


def say(*lines: object, verdict: Verdict | None = None) -> None:
    style = STYLES[verdict] if verdict else ""
    for line in lines:
        new_console().print(Text(printable(line), style), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A name that starts with ">" makes its column right-aligned."""
    columns = [_column(name) for name in header]
    grid = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        grid.add_row(*(_cell(value) for value in row))
    new_console().print(grid)


def _column(name: str) -> Column:
    is_number = name.startswith(">")
    return Column(name.lstrip(">"), justify="right" if is_number else "left", overflow="fold")


def _cell(value: object) -> Text:
    style = STYLES[value] if isinstance(value, Verdict) else ""
    return Text(printable(value), style)


def print_statement(statement: Statement) -> None:
    """How a command's output ends."""
    verdict = statement.outcome.verdict
    say("", *statement.scope)
    say("", f"{verdict}: {statement.headline}", verdict=verdict)


def print_summary(summary: Summary, statement: Statement) -> None:
    for model in dict.fromkeys(manifest.model for manifest in summary.manifests):
        manifests = [manifest for manifest in summary.manifests if manifest.model == model]
        say(*wording.titles(manifests), "")
        table(_COLUMNS, [_layer_row(layer) for layer in summary.layers if layer.model == model])
        _print_parts([part for part in summary.parts if part.model == model])
    _print_failures(summary)
    _print_part_failures(summary)
    print_statement(statement)


def _layer_row(summary: LayerSummary) -> list[object]:
    covered = sorted(summary.phases, reverse=True) + summary.inner_ops
    return [
        summary.layer.name,
        f"{summary.checks:,}",
        f"{len(summary.head_ratios)}/{summary.num_heads}" if summary.num_heads else "",
        " ".join(covered),
        f"{summary.budget_ratio:.3g}" if summary.checks else "",
        summary.verdict,
        ", ".join(summary.causes + summary.health),
    ]


def _print_parts(parts: Sequence[PartSummary]) -> None:
    """A line for each failing part, and one for the others of each kind."""
    if not any(part.checks for part in parts):
        return
    rows = []
    for kind in dict.fromkeys(part.kind for part in parts):
        others = [part for part in parts if part.kind == kind and not part.failures]
        if others:
            rows.append(_parts_row(kind, others))
    rows += [_parts_row(part.name, [part]) for part in parts if part.failures]
    say("")
    table(_PART_COLUMNS, rows)


def _parts_row(name: str, parts: Sequence[PartSummary]) -> list[object]:
    """Those of the parts that have a check share their verdict."""
    checked = [part for part in parts if part.checks]
    return [
        name,
        f"{len(checked)}/{len(parts)}",
        f"{sum(part.checks for part in parts):,}",
        f"{sum(part.rows for part in parts):,}",
        f"{max(part.budget_ratio for part in checked):.3g}" if checked else "",
        (checked or parts)[0].verdict,
        ", ".join(cause for part in parts for cause in part.causes),
    ]


def _print_part_failures(summary: Summary) -> None:
    failing = [part for part in summary.parts if part.failures]
    failing.sort(key=lambda part: -part.verdict.severity)
    for part in failing[:_EXAMPLES]:
        failure = part.failures[0]
        say("", part_wording.place(part, failure), verdict=failure.verdict)
        say(*(f"  {line}" for line in summary_wording.earlier_start(summary, part, failure)))
        say(*(f"  {line.strip()}" for line in str(failure.example.finding).split("\n")))
    others = sum(len(part.failures) for part in failing) - len(failing[:_EXAMPLES])
    if others:
        say("", f"--json lists the other {others:,} failures of parts.")


class _Example(NamedTuple):
    layer: LayerSummary
    failure: FailureGroup[Record]


def _print_failures(summary: Summary) -> None:
    examples = [_Example(layer, failure) for layer in summary.layers for failure in layer.failures]
    examples.sort(key=lambda example: -example.failure.verdict.severity)
    for layer, failure in examples[:_EXAMPLES]:
        record = failure.example
        share = f"{failure.count:,} of {layer.checks:,} checks"
        say("", f"{record.place} ({share})", verdict=failure.verdict)
        say(*(f"  {line}" for line in summary_wording.earlier_start(summary, layer, failure)))
        for line in str(record.finding).split("\n"):
            say(f"  {line.strip()}")
        say(*(f"  {hint}" for hint in wording.reproduction_hints(record)))
    if len(examples) > _EXAMPLES:
        say("", f"--json lists the other {len(examples) - _EXAMPLES} failures.")
