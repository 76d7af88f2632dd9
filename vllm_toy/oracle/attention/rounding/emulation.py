"""Emulated kernels, for rounding errors that the budgets' formulas cannot see.

The formulas take errors to be independent. Equal or nearly equal logits round the same way, and
tiny weights all underflow to zero. An emulated kernel suffers the same. Each one rounds on a
stretched grid, so that no value is exact by luck.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.attention.exact import Chunk, Softmax, chunks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding.budgets import Arithmetic
from vllm_toy.oracle.precision import Precision

_STRETCHES = (1.0, 0.93, 0.81, 0.71, 0.62, 0.55)
# A kernel may put part of the scale on Q and part on K. Any factors that round will do.
_QUERY_FACTOR = 0.77
_KEY_FACTOR = 0.87


class Shortcut(enum.Enum):
    """The usual ways in which logits lose precision. Each value describes one for a finding."""

    PRODUCTS = "Q times K is rounded to {dtype}, then scaled"
    SCALED = "the logits are rounded to {dtype}"
    QUERY = "Q is scaled in {dtype} before the product"

    def describe(self, precision: Precision) -> str:
        return self.value.format(dtype=precision.result.name)


class _RoundingGrid(NamedTuple):
    """The numbers that one emulated kernel rounds to."""

    precision: Precision
    stretch: float = 1.0
    truncate: bool = False

    def round(self, x: Tensor) -> Tensor:
        return self.precision.round(x * self.stretch, self.truncate).div_(self.stretch)


def sound_outputs(problem: Problem, cells: Cells, arithmetic: Arithmetic) -> list[Tensor]:
    """Emulate kernels that keep logits in float32 and round the weights. Each is `[h, r, Dv]`."""
    precision = arithmetic.precision
    outputs = [problem.empty(cells, problem.value_size) for _ in _STRETCHES]
    for chunk in chunks(problem, cells):
        for index, stretch in enumerate(_STRETCHES):
            grid = _RoundingGrid(precision, stretch, truncate=precision.truncates and index < 2)
            # Fused kernels round weights relative to the largest; others after normalising,
            # which float8 has no range for.
            is_fused = index % 2 == 0 or precision.is_float8
            output = _sound_output(chunk, grid, arithmetic.rounds_inputs, is_fused)
            outputs[index][chunk.place] = output
    return outputs


def coarse_outputs(
    problem: Problem, cells: Cells, precision: Precision, truncating: bool = True
) -> list[Tensor]:
    """Emulate kernels that round every intermediate. Each output is `[h, r, Dv]`."""
    grids = [_RoundingGrid(precision.result, stretch) for stretch in _STRETCHES]
    if truncating:
        grids += [
            _RoundingGrid(precision.result, stretch, truncate=True) for stretch in _STRETCHES[::2]
        ]
    outputs = [problem.empty(cells, problem.value_size) for _ in grids]
    for chunk in chunks(problem, cells):
        for grid, output in zip(grids, outputs, strict=True):
            output[chunk.place] = _coarse_output(chunk, grid)
    return outputs


def shortcut_output(
    problem: Problem, cells: Cells, precision: Precision, shortcut: Shortcut | None
) -> Tensor:
    """The output, `[h, r, Dv]`, of a kernel that is exact but for `shortcut`."""
    output = problem.empty(cells, problem.value_size)
    for chunk in chunks(problem, cells):
        output[chunk.place] = shortcut_softmax(chunk, precision, shortcut).output
    return output


def shortcut_softmax(chunk: Chunk, precision: Precision, shortcut: Shortcut | None) -> Softmax:
    grid = _RoundingGrid(precision.result)
    match shortcut:
        case None:
            logits = chunk.logits()
        case Shortcut.PRODUCTS:
            products = grid.round(chunk.query @ chunk.key.mT)
            logits = _rounded_logits(chunk, grid.round(products * chunk.scale), grid)
        case Shortcut.SCALED:
            scores = grid.round(chunk.query @ chunk.key.mT * chunk.scale)
            logits = _rounded_logits(chunk, scores, grid)
        case Shortcut.QUERY:
            query = grid.round(chunk.query * chunk.scale)
            logits = chunk.logits(query @ chunk.key.mT)
    return chunk.softmax(logits)


def _sound_output(chunk: Chunk, grid: _RoundingGrid, rounds_inputs: bool, is_fused: bool) -> Tensor:
    query = grid.round(chunk.query) if rounds_inputs else chunk.query
    key = grid.round(chunk.key) if rounds_inputs else chunk.key
    value = grid.round(chunk.value) if rounds_inputs else chunk.value
    softmax = chunk.softmax(chunk.logits(query @ key.mT * chunk.scale))
    if not is_fused:
        return grid.round(softmax.weights) @ value
    top_weight = (softmax.top_logit - softmax.log_sum).exp().clamp_(min=1e-300)[..., None]
    return (grid.round(softmax.weights / top_weight) @ value) * top_weight


def _coarse_output(chunk: Chunk, grid: _RoundingGrid) -> Tensor:
    query = grid.round(chunk.query * _QUERY_FACTOR)
    key = grid.round(chunk.key * _KEY_FACTOR)
    rest_of_scale = chunk.scale / _QUERY_FACTOR / _KEY_FACTOR
    scores = grid.round(query @ key.mT)
    scores = grid.round(scores * rest_of_scale)
    softmax = chunk.softmax(_rounded_logits(chunk, scores, grid))
    return grid.round(softmax.weights) @ chunk.value


def _rounded_logits(chunk: Chunk, scores: Tensor, grid: _RoundingGrid) -> Tensor:
    """Like `Chunk.logits`, with a rounding after every step."""
    if chunk.softcap:
        scores = grid.round(scores / chunk.softcap)
        scores = grid.round(scores.tanh())
        scores = grid.round(scores * chunk.softcap)
    if chunk.score_mod is not None:
        scores = grid.round(chunk.score_mod(scores))
    if chunk.bias is not None:
        scores = grid.round(scores + grid.round(chunk.bias))
    return chunk.hide(scores)
