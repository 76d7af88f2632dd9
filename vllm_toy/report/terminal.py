"""Prints reports. Whatever comes from a trace goes through `printable`, and never as markup."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_toy.oracle.finding import Verdict
from vllm_toy.text import printable
from vllm_toy.trace.summary import LayerSummary, Summary, reproduction

if TYPE_CHECKING:
    from vllm_toy.compare.diff import Diff

_STYLES = {
    Verdict.UNCHECKED: "dim",
    Verdict.ROUNDING: "green",
    Verdict.PRECISION_LOSS: "yellow",
    Verdict.BUG: "bold red",
}
_EXAMPLES = 5


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no edge to fold at.
    return console


def say(*lines: object, verdict: Verdict | None = None) -> None:
    for line in lines:
        _console().print(Text(printable(line), _STYLES[verdict] if verdict else ""), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A name that starts with ">" makes its column right-aligned."""
    columns = (
        Column(
            name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold"
        )
        for name in header
    )
    grid = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        grid.add_row(
            *(Text(printable(x), _STYLES[x] if isinstance(x, Verdict) else "") for x in row)
        )
    _console().print(grid)


def _layer_row(summary: LayerSummary) -> list[object]:
    coverage = [*sorted(summary.phases, reverse=True), *(["rope"] if summary.rope_checks else [])]
    return [
        summary.layer.name,
        f"{summary.checks:,}",
        f"{len(summary.head_ratios)}/{summary.num_heads}" if summary.num_heads else "",
        " ".join(coverage),
        f"{summary.budget_ratio:.3g}" if summary.checks else "",
        summary.verdict,
        ", ".join([*summary.causes, *summary.health]),
    ]


def _print_failures(summary: Summary) -> None:
    examples = [(layer, kind) for layer in summary.layers for kind in layer.ranked_failures]
    examples.sort(key=lambda example: -example[1][0].severity)
    for layer, kind in examples[:_EXAMPLES]:
        record = layer.examples[kind]
        say(
            "",
            f"{record.place} ({layer.failures[kind]:,} of {layer.checks:,} checks)",
            verdict=kind[0],
        )
        say(*(f"  {line.strip()}" for line in str(record.finding).split("\n")))
        if record.case:
            say(f"  Reproduce it: {reproduction(record)}")
    if len(examples) > _EXAMPLES:
        say("", f"--json lists the other {len(examples) - _EXAMPLES} failures.")


def print_summary(summary: Summary) -> None:
    for model in dict.fromkeys(manifest.model for manifest in summary.manifests):
        say(*dict.fromkeys(m.title for m in summary.manifests if m.model == model), "")
        rows = (_layer_row(layer) for layer in summary.layers if layer.model == model)
        table(
            ("layer", ">checks", ">heads", "covered", ">error/budget", "verdict", "causes, health"),
            rows,
        )
    _print_failures(summary)
    if lines := summary.caveats:
        say("", *lines)
    say("", f"{summary.verdict}: {summary.headline}", verdict=summary.verdict)


def print_diff(diff: "Diff") -> None:
    say(f"A: {diff.sides[0]}", f"B: {diff.sides[1]}", "")
    if diff.layers:
        rows = (
            [
                layer.name,
                layer.rows,
                *(
                    f"{x:.1e}"
                    for x in (
                        layer.inputs,
                        layer.input_limit,
                        layer.differences["output"],
                        layer.output_limit,
                    )
                ),
                layer.origin or "",
            ]
            for layer in diff.layers
        )
        table(
            (
                "layer",
                ">rows",
                ">inputs differ",
                ">limit",
                ">outputs differ",
                ">limit",
                "exceeded by",
            ),
            rows,
        )
        say("")
    say(*diff.caveats)
    say(f"{diff.verdict}: {diff.headline}", verdict=diff.verdict)
