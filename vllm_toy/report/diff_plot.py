"""Lays out the plot of a diff's differences along the model, with a logarithmic vertical axis.

All coordinates are percentages of the plot's width or height.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_toy.compare.diff import compared, first_of, largest_of
from vllm_toy.compare.judge import SiteDiff

_MAX_TICKS = 16
_MAX_LEVELS = 8
_SMALLEST = 1e-9
_LARGEST = 10.0


class PlotLine(NamedTuple):
    name: str  # Its CSS class.
    points: list[tuple[float, float]]
    has_dots: bool


@dataclass(frozen=True)
class Plot:
    lines: list[PlotLine]
    levels: list[tuple[float, str]]  # The labels of the vertical axis, each at its height.
    ticks: list[tuple[float, str]]  # The same, for the horizontal axis.
    gaps: list[float]  # The left edges of columns that were not compared.
    column_width: float
    first: float | None  # Where the traces part.
    largest: float | None


def plot_of(results: Sequence[SiteDiff]) -> Plot | None:
    """Plot layers or parts, with a column for each. None if none of them was compared."""
    if not compared(results):
        return None
    columns = [_powers(each) for each in results]
    powers = [power for column in columns for power in column.values()]
    low = math.floor(min(powers))
    high = math.floor(max(powers)) + 1
    width = 100 / len(columns)

    def x_of(index: int) -> float:
        return round(width * (index + 0.5), 2)

    def y_of(power: float) -> float:
        return round(100 * (high - power) / (high - low), 2)

    lines = []
    # No line crosses a column that was not compared.
    for _, group in itertools.groupby(range(len(columns)), lambda index: bool(columns[index])):
        run = list(group)
        for name in columns[run[0]]:
            points = [(x_of(index), y_of(columns[index][name])) for index in run]
            lines.append(PlotLine(name, points, has_dots=not name.endswith("-limit")))
    ticks = [(x_of(index), label) for index, label in _labels(results)]
    level_step = math.ceil((high - low) / _MAX_LEVELS)
    places = {each.site: x_of(index) for index, each in enumerate(results)}
    first = first_of(results)
    largest = largest_of(results)
    return Plot(
        lines,
        levels=[(y_of(power), f"1e{power}") for power in range(low, high + 1, level_step)],
        ticks=ticks[:: max(1, math.ceil(len(ticks) / _MAX_TICKS))],
        gaps=[round(width * index, 2) for index, column in enumerate(columns) if not column],
        column_width=round(width, 2),
        first=places[first.site] if first else None,
        largest=places[largest.site] if largest and largest.measured.largest else None,
    )


def _powers(result: SiteDiff) -> dict[str, float]:
    """The logarithms of a column's differences and limits, by CSS class."""
    pairs = {} if result.skipped else result.against_limits
    values = {f"{name}s": size for name, (size, _) in pairs.items()}
    values |= {f"{name}-limit": limit for name, (_, limit) in pairs.items()}
    # NaN fails the comparison, and so is drawn at the top.
    return {
        name: math.log10(max(x, _SMALLEST) if x < _LARGEST else _LARGEST)
        for name, x in values.items()
    }


def _labels(results: Sequence[SiteDiff]) -> Iterator[tuple[int, str]]:
    """Label the column of each attention layer, and that of the first part of each layer."""
    previous_layer = None
    for index, site in enumerate(each.site for each in results):
        if not site.is_part:
            yield index, f"{site.kind[:1]}{site.index}"
        elif site.layer and site.layer != previous_layer:
            yield index, site.layer.rpartition(".")[2]
        previous_layer = site.layer
