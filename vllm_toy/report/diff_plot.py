"""Lays out differences along a model, with a logarithmic vertical axis. Places are percentages."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.parts import PartDiff

_Compared = LayerDiff | PartDiff

_MAX_TICKS = 16
_MAX_LEVELS = 8
_SMALLEST = 1e-9
_LARGEST = 10.0


class Column(NamedTuple):
    """A layer or a part. Its values are by CSS class, and empty if it was not compared."""

    name: str
    label: str  # On the axis. It may be empty.
    differences: Mapping[str, float]
    limits: Mapping[str, float]


class Point(NamedTuple):
    x: float
    y: float


class Mark(NamedTuple):
    at: float  # Along its axis.
    label: str


class Line(NamedTuple):
    name: str
    points: list[Point]
    has_dots: bool


@dataclass(frozen=True)
class Plot:
    lines: list[Line]
    levels: list[Mark]
    ticks: list[Mark]
    gaps: list[float]  # The left edges of columns that were not compared.
    column_width: float
    first: float | None  # Where the traces part.
    largest: float | None


def _power(difference: float) -> float:
    """NaN is as bad as it gets."""
    return math.log10(max(difference, _SMALLEST) if difference < _LARGEST else _LARGEST)


def plot(columns: Sequence[Column], first: _Compared | None, largest: _Compared | None) -> Plot:
    """Some column must have values."""
    values = [{**column.differences, **column.limits} for column in columns]
    powers = [_power(value) for by_name in values for value in by_name.values()]
    low = math.floor(min(powers))
    high = math.floor(max(powers)) + 1
    width = 100 / len(columns)

    def x_of(index: int) -> float:
        return round(width * (index + 0.5), 2)

    def y_of(power: float) -> float:
        return round(100 * (high - power) / (high - low), 2)

    lines = []
    # No line crosses a column that was not compared.
    for _, group in itertools.groupby(range(len(columns)), lambda index: bool(values[index])):
        run = list(group)
        for name in values[run[0]]:
            points = [Point(x_of(index), y_of(_power(values[index][name]))) for index in run]
            lines.append(Line(name, points, has_dots=name in columns[run[0]].differences))
    ticks = [
        Mark(x_of(index), column.label) for index, column in enumerate(columns) if column.label
    ]
    tick_step = max(1, math.ceil(len(ticks) / _MAX_TICKS))
    places = {column.name: x_of(index) for index, column in enumerate(columns)}
    level_step = math.ceil((high - low) / _MAX_LEVELS)
    return Plot(
        lines,
        levels=[Mark(y_of(power), f"1e{power}") for power in range(low, high + 1, level_step)],
        ticks=ticks[::tick_step],
        gaps=[round(width * index, 2) for index, by_name in enumerate(values) if not by_name],
        column_width=round(width, 2),
        first=None if first is None else places[first.name],
        largest=places[largest.name] if largest and largest.difference else None,
    )
