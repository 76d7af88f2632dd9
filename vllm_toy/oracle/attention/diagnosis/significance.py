"""Weighs a fault against coarse rounding, by the direction of the error as well as its size.

Rounding a logit moves a row along `v_j - o`, and rounding a statistic moves it along `o`. So a
coarse kernel's noise is large in a few directions and small in the rest. Measured in units of
that noise, a fault can stand out in one row although its error is inside the coarse budget.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact.blocks import blocks
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.rounding import emulation
from vllm_toy.oracle.attention.rounding.coarse_budget import logit_noise
from vllm_toy.oracle.attention.rounding.logit_errors import operand_noise
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16

_MAX_CELLS = 32
_MAX_PRODUCTS = 2**28
# The standard deviations of one rounding and of two, in units of roundoff.
_ONE_ROUNDING = 0.42
_TWO_ROUNDINGS = 0.6
# Budgets are about this many standard deviations.
_BUDGET = 5
# Past this error in a logit, the noise is no longer linear in it.
_MAX_LOGIT_ERROR = 0.25
# By how many roundoffs truncation shrinks all rows alike, and a rounded constant moves the scale.
_SHARED_GAIN = 2.0
_SHARED_SCALE = 0.5
# A fault must remove this much squared error, which is five deviations; more for each fitted value.
_EVIDENCE = 25
_EVIDENCE_PER_VALUE = 10


class _Cell(NamedTuple):
    head: int  # Places in the probe.
    row: int
    root: Tensor  # [Dv, Dv]: the Cholesky factor of the noise's covariance
    by_scale: Tensor  # [Dv]: how the row moves with the logarithm of the scale


class CoarseNoise:
    """The noise of a coarse kernel in the probe's worst cells, as a normal distribution."""

    def __init__(self, probe: Comparison) -> None:
        self._probe = probe

    def cannot_mimic(self, fault: Fault, expected: Tensor, scope: Tensor) -> bool:
        """Whether the output follows `expected`, `[h, r, Dv]`, too closely for rounding."""
        cells = [cell for cell in self._cells if scope[cell.head, cell.row]]
        if not cells:
            return False
        probe = self._probe
        # The scale's own fit already discounts what a rounded constant explains.
        whiten = _Whitener(probe, cells, shares_scale=fault.cause != "scale")
        error = whiten(probe.output)
        shift = whiten(expected)
        evidence = error.square().sum() - (error - shift).square().sum()
        needed = _EVIDENCE + _EVIDENCE_PER_VALUE * fault.num_fitted
        if not evidence > needed:
            return False
        # Alike logits round alike, so the noise can be larger than its formula.
        direction = shift / shift.norm()
        emulated = torch.stack([whiten(output) @ direction for output in self._emulated])
        return bool(evidence > needed * emulated.square().mean())

    @cached_property
    def _emulated(self) -> list[Tensor]:
        probe = self._probe
        return emulation.coarse_outputs(probe.problem, probe.cells, probe.precision, False)

    @cached_property
    def _cells(self) -> list[_Cell]:
        probe = self._probe
        if probe.precision not in (BFLOAT16, FLOAT16) or probe.arithmetic.rounds_inputs:
            return []
        problem = probe.problem
        excess = (probe.error / probe.tight).where(probe.num_visible > 1, 0).flatten()
        affordable = max(1, _MAX_PRODUCTS // (problem.num_keys * problem.value_size**2))
        count = min(_MAX_CELLS, affordable, int((excess > 0).sum()))
        places = [
            divmod(index, len(probe.cells.rows)) for index in excess.topk(count).indices.tolist()
        ]
        cells = [self._cell(head, row) for head, row in places]
        return [cell for cell in cells if cell is not None]

    def _cell(self, head: int, row: int) -> _Cell | None:
        probe = self._probe
        u = probe.precision.roundoff
        cells = probe.cells
        alone = Cells(cells.batch, cells.heads[head : head + 1], cells.rows[row : row + 1])
        block = next(blocks(probe.problem, alone))
        softmax = block.softmax()
        weights = softmax.weights[0, 0]
        output = softmax.output[0, 0]
        value = block.value[0]

        logit_errors = u * logit_noise(block, softmax).hypot(operand_noise(block))[0, 0]
        logit_errors = logit_errors.where(weights > 0, 0)
        if not (weights * logit_errors).sum() < _MAX_LOGIT_ERROR:
            return None
        pulls = weights[:, None] * (value - output)
        # Each row of this is how one rounding moves the output.
        moves = torch.cat(
            [
                _TWO_ROUNDINGS * logit_errors[:, None] * pulls,
                _TWO_ROUNDINGS * u * weights[:, None] * value,
                _TWO_ROUNDINGS * u * output.abs().diag(),
                _ONE_ROUNDING * probe.exposure.log_gain[head, row] / 2 * output[None],
            ]
        )
        rest = (probe.tight + probe.exposure.totals)[head, row] / _BUDGET
        covariance = moves.mT @ moves
        covariance.diagonal().add_(rest.square() / len(output))
        root, failed = torch.linalg.cholesky_ex(covariance)
        return None if failed else _Cell(head, row, root, block.scores()[0, 0] @ pulls)


class _Whitener:
    """Maps an output, `[h, r, Dv]`, to its error in some cells, in units of their noise."""

    def __init__(self, probe: Comparison, cells: list[_Cell], shares_scale: bool) -> None:
        self._places = ([cell.head for cell in cells], [cell.row for cell in cells])
        self._exact = probe.expected[self._places]
        self._roots = torch.stack([cell.root for cell in cells])
        self._shared: list[Tensor] = []  # Noise that moves all cells together.
        u = probe.precision.roundoff
        self._shared.append(self._in_units(_SHARED_GAIN * u * self._exact))
        if shares_scale:
            by_scale = torch.stack([cell.by_scale for cell in cells])
            self._shared.append(self._in_units(_SHARED_SCALE * u * by_scale))

    def __call__(self, output: Tensor) -> Tensor:
        return self._in_units(output[self._places] - self._exact)

    def _in_units(self, error: Tensor) -> Tensor:
        """From `[cells, Dv]` to `[cells * Dv]`."""
        x = torch.linalg.solve_triangular(self._roots, error[..., None], upper=False).flatten()
        for shared in self._shared:
            square = shared.square().sum().clamp(min=1e-30)
            x = x - shared * (shared @ x) / square * (1 - (1 + square).rsqrt())
        return x
