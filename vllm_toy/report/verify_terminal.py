"""Prints a `Report`: the verdict, the model as a grid, and what is wrong."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import verify_wording as words
from vllm_toy.report.part_grid import Block, blocks_of
from vllm_toy.report.view import Statement
from vllm_toy.report.terminal import STYLES, new_console, say
from vllm_toy.report.wording import listed
from vllm_toy.results.report import PartResult, Report
from vllm_toy.text import printable
from vllm_toy.verification.restarts import Narrowed

_GROUP = 10  # Layers between two marks of the ruler.
_BAND = 40  # Layers in a line, which then fits 80 columns.
_MAX_DETAILED = 3
_SYMBOLS = {
    Verdict.ROUNDING: ".",
    Verdict.PRECISION_LOSS: "~",
    Verdict.BUG: "X",
    Verdict.UNCHECKED: "?",
}
_LEGEND = "  ".join(f"{symbol} {verdict}" for verdict, symbol in _SYMBOLS.items())


def print_verification(
    found: Report, statement: Statement, narrowed: Narrowed | None = None
) -> None:
    verdict = statement.outcome.verdict
    say(f"{verdict}: {statement.headline}", verdict=verdict)
    say(words.title(found), "")
    say(f"Outputs: {found.outputs.verdict}", verdict=found.outputs.verdict)
    _indented(words.outputs_lines(found))
    if found.parts_checked:
        say("", f"Parts:  {_LEGEND}")
        for line in grid_lines(found.parts):
            new_console().print(line, soft_wrap=True)
    _print_failures(words.failing_parts(found))
    if found.notes:
        say("", *found.notes)
    if narrowed is not None:
        say("", "Restarts:")
        _indented(words.narrowing_lines(narrowed))
    say("", *statement.scope)
    if verdict != Verdict.ROUNDING:
        say(words.advice(found, statement.outcome, narrowed))


def _indented(lines: Sequence[str]) -> None:
    say(*(f"  {line}" for line in lines))


def _print_failures(parts: Sequence[PartResult]) -> None:
    for part in parts[:_MAX_DETAILED]:
        say("", words.part_heading(part), verdict=part.finding.verdict)
        _indented(words.part_lines(part))
    others = [part.name for part in parts[_MAX_DETAILED:]]
    if others:
        say("", f"Also beyond rounding (--json has the details): {listed(others)}.")


def grid_lines(parts: Sequence[PartResult]) -> Iterator[Text]:
    lines = [line for block in blocks_of(parts) for line in _labelled(block)]
    width = max(len(printable(label)) for label, _ in lines)
    for label, cells in lines:
        line = Text(f"  {printable(label):<{width}}  ") + cells
        line.rstrip()
        yield line


def _labelled(block: Block) -> Iterator[tuple[str, Text]]:
    if block.stack is None:
        yield from ((row.label, _cells(row.cells)) for row in block.rows)
        return
    for start in range(0, len(block.layers), _BAND):
        marks = block.layers[start : start + _BAND : _GROUP]
        yield block.stack, Text(" ".join(f"{printable(x):<{_GROUP}}" for x in marks), "dim")
        for row in block.rows:
            yield f"  {row.label}", _cells(row.cells[start : start + _BAND])


def _cells(parts: Sequence[PartResult | None]) -> Text:
    text = Text()
    for index, part in enumerate(parts):
        if index and index % _GROUP == 0:
            text.append(" ")
        if part is None:
            text.append(" ")
        else:
            text.append(_SYMBOLS[part.finding.verdict], STYLES[part.finding.verdict])
    return text
