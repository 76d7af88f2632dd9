"""Lays out a diff's differences by layer, with a logarithmic vertical axis."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vllm_toy.compare.diff import Diff
from vllm_toy.report.diff_wording import table_row

# The box that `assets/page.html` draws in.
_WIDTH = 720
_HEIGHT = 260
_MAX_TICKS = 16


class Point(NamedTuple):
    x: float
    y: float


class Mark(NamedTuple):
    at: float  # Along its axis.
    label: str


@dataclass(frozen=True)
class Plot:
    series: dict[str, list[Point]]  # By CSS class.
    levels: list[Mark]
    ticks: list[Mark]
    first: float | None  # Where the traces part.
    table: list[list[str]]


def _power(difference: float) -> float:
    within_range = min(max(difference, 1e-9), 10)
    return math.log10(within_range)


def plot(diff: Diff) -> Plot:
    layers = diff.layers
    powers = {
        "inputs": [_power(layer.measured.inputs) for layer in layers],
        "outputs": [_power(layer.measured.output) for layer in layers],
        "input-limit": [_power(layer.input_limit) for layer in layers],
        "output-limit": [_power(layer.output_limit) for layer in layers],
    }
    all_powers = [power for values in powers.values() for power in values]
    low = math.floor(min(all_powers))
    high = math.floor(max(all_powers)) + 1

    def x_of(index: int) -> float:
        return round(_WIDTH * (index + 0.5) / len(layers), 1)

    def y_of(power: float) -> float:
        return round(_HEIGHT * (high - power) / (high - low), 1)

    def points(values: list[float]) -> list[Point]:
        return [Point(x_of(index), y_of(power)) for index, power in enumerate(values)]

    labels = [f"{layer.place.kind[:1]}{layer.place.index}" for layer in layers]
    ticks = [Mark(x_of(index), label) for index, label in enumerate(labels)]
    tick_step = math.ceil(len(layers) / _MAX_TICKS)
    return Plot(
        series={name: points(values) for name, values in powers.items()},
        levels=[Mark(y_of(power), f"1e{power}") for power in range(low, high + 1)],
        ticks=ticks[::tick_step],
        first=None if diff.first is None else x_of(layers.index(diff.first)),
        table=[table_row(layer) for layer in layers],
    )
