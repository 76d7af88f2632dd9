"""Renders a view in the terminal. All text goes through `printable`, and never as markup."""

from collections.abc import Iterator, Sequence

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.part_grid import GridBlock, blocks_of
from vllm_toy.report.view import Lines, Table, View
from vllm_toy.results.report import PartResult
from vllm_toy.text import printable

_STYLES = {
    Verdict.UNCHECKED: "dim",
    Verdict.ROUNDING: "green",
    Verdict.PRECISION_LOSS: "yellow",
    Verdict.BUG: "bold red",
}
_SYMBOLS = {
    Verdict.ROUNDING: ".",
    Verdict.PRECISION_LOSS: "~",
    Verdict.BUG: "X",
    Verdict.UNCHECKED: "?",
}
_LEGEND = "  ".join(f"{symbol} {verdict}" for verdict, symbol in _SYMBOLS.items())
_GROUP = 10  # Layers between two marks of the ruler.
_BAND = 40  # Layers in a line, which then fits 80 columns.


def print_view(view: View) -> None:
    for block in view.blocks():
        if isinstance(block, Lines):
            say(*block.lines, verdict=block.verdict)
        elif isinstance(block, Table):
            _print_table(block)
        else:
            say(f"Parts:  {_LEGEND}")
            for line in grid_lines(block.parts):
                _console().print(line, soft_wrap=True)


def say(*lines: object, verdict: Verdict | None = None) -> None:
    style = _STYLES[verdict] if verdict else ""
    for line in lines:
        _console().print(Text(printable(line), style), soft_wrap=True)


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no edge to fold at.
    return console


def _print_table(table: Table) -> None:
    grid = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for name in table.header:
        is_number = name.startswith(">")
        grid.add_column(name.lstrip(">"), justify="right" if is_number else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(_cell(value) for value in row))
    _console().print(grid)


def _cell(value: object) -> Text:
    style = _STYLES[value] if isinstance(value, Verdict) else ""
    return Text(printable(value), style)


def grid_lines(parts: Sequence[PartResult]) -> Iterator[Text]:
    """Draw a model with a column for each layer, and a row for each of its parts."""
    lines = [line for block in blocks_of(parts) for line in _labelled(block)]
    width = max(len(printable(label)) for label, _ in lines)
    for label, cells in lines:
        line = Text(f"  {printable(label):<{width}}  ") + cells
        line.rstrip()
        yield line


def _labelled(block: GridBlock[PartResult]) -> Iterator[tuple[str, Text]]:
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
            text.append(_SYMBOLS[part.verdict], _STYLES[part.verdict])
    return text
