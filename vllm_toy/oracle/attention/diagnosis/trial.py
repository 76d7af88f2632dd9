"""Decides whether one fault explains a probe's output better than coarse rounding does.

Rounding a logit moves a row along `v_j - o`, and rounding a statistic moves it along `o`. So a
coarse kernel's noise is large in a few directions and small in the rest. `CoarseNoise` measures
errors in units of that noise, where a fault can stand out in one row although its error is inside
the coarse budget.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison, distance, squared_error
from vllm_toy.oracle.attention.comparison.scan import places_of_largest
from vllm_toy.oracle.attention.exact import Chunk, Softmax, chunks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding import emulation
from vllm_toy.oracle.attention.rounding.budgets import logit_noise, operand_noise
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16

# A fault has to remove three quarters of the squared error that it claims to explain.
MAX_REMAINING_ERROR = 0.25
# Under coarse rounding it may instead stand this many standard errors clear, in this many cells.
_STANDARD_ERRORS = 8
_EFFECTIVE_CELLS = 8
# By how many roundoffs a kernel shrinks its rows if it truncates the weights and the output.
_TRUNCATION = 2
# Rounded statistics rescale each row at random, so errors that are only that have to match in
# this many cells.
RESCALED_CELLS = 8

# The cells that are modelled, and the elements of `v_j - o` that they may take.
_MAX_CELLS = 16
_MAX_HEADS = 8
_MAX_ELEMENTS = 2**22
# The standard deviations of one rounding and of two, in units of roundoff.
_ONE_ROUNDING = 0.42
_TWO_ROUNDINGS = 0.6
# A running sum is taken to be rounded once for this many keys.
_KEYS_PER_SUM = 128
# Budgets are about this many standard deviations.
_BUDGET = 5
# Past this error in a logit, the noise is no longer linear in it.
_MAX_LOGIT_ERROR = 0.25
# By how many roundoffs truncation shrinks all rows alike, and a rounded constant moves the scale.
_SHARED_GAIN = 1.0
_SHARED_SCALE = 0.5
# The squared error that a fault must remove: four deviations of the coarsest kernel's noise.
_EVIDENCE = 16
# What that rises by for each value that was fitted, or that a search picked.
_PER_FITTED_VALUE = 2
_PER_PICKED_VALUE = 8


class FaultTrial:
    """One fault compared with the output. Each `scope`, `[h, r]`, marks the cells that count."""

    def __init__(
        self, fault: Fault[Problem], probe: CellComparison, noise: "CoarseNoise", is_known_bug: bool
    ) -> None:
        self.fault = fault
        self._probe = probe
        self._noise = noise
        self._is_known_bug = is_known_bug
        # Where the fault leaves a row without keys, any output fits: its error counts as zero.
        self._faulty = probe.against(fault.problem)

    @property
    def moves(self) -> Tensor:
        """The cells, `[h, r]`, that the fault takes out of their budget."""
        return distance(self._faulty.expected, self._probe.expected) > self._probe.tight

    def remaining(self, scope: Tensor) -> float:
        """The share of the failing cells' squared error that the fault leaves."""
        failing = scope & self._probe.beyond_tight
        if not (failing & self._faulty.checkable).any():
            return math.inf
        budget = self._probe.tight[failing]
        before = squared_error(self._probe.error[failing], budget)
        after = squared_error(self._faulty.error[failing], budget)
        return after / before

    def matches_tightly(self, scope: Tensor) -> bool:
        """Whether the fault brings the cells inside the tight budget, and not by chance."""
        faulty = self._faulty
        if self.remaining(scope) > MAX_REMAINING_ERROR:
            return False
        if not (faulty.error <= faulty.tight)[scope].all():
            return False
        return self._is_known_bug or self._has_enough_cells(scope) or self._exceeds_noise(scope)

    def matches_coarsely(self, scope: Tensor) -> bool:
        """Whether the fault and coarse rounding together explain the cells, and not by chance."""
        faulty = self._faulty
        remaining = self.remaining(scope)
        if remaining >= 1:
            return False
        removes_most = self._is_known_bug and remaining <= MAX_REMAINING_ERROR
        if not (removes_most or self._is_aligned(scope) or self._exceeds_noise(scope)):
            return False
        if faulty.beyond_coarse[scope].any():
            return False
        # A wrong fault can hide in the coarse budget's allowance for rescaled rows.
        is_close = faulty.error <= 2 * faulty.coarse
        return bool(is_close[scope].double().mean() > 0.9)

    def _has_enough_cells(self, scope: Tensor) -> bool:
        needed = self.fault.min_cells
        if needed is None:
            return False
        probe = self._probe
        if (probe.coarse_error <= probe.tight)[scope].all():
            return int((scope & probe.beyond_tight).sum()) >= max(needed, RESCALED_CELLS)
        return needed == 1 or int((scope & (self._faulty.num_visible > 1)).sum()) >= needed

    def _exceeds_noise(self, scope: Tensor) -> bool:
        faulty = self._faulty
        return self._noise.cannot_mimic(self.fault, faulty.expected, scope & faulty.checkable)

    def _is_aligned(self, scope: Tensor) -> bool:
        """Whether the error follows the fault's direction far more than noise would."""
        if not self.fault.is_simple:  # It can follow the noise itself.
            return False
        probe = self._probe
        scope = scope & self._faulty.checkable
        noise = probe.coarse[scope][:, None]
        shift = (self._faulty.expected - probe.expected)[scope] / noise
        strengths = shift.square().sum(-1)
        total = strengths.sum()
        if not total > 0 or total.square() < _EFFECTIVE_CELLS * strengths.square().sum():
            return False

        def alignment(output: Tensor) -> Tensor:
            error = (output - probe.expected)[scope] / noise
            return (error * shift).sum(-1)

        terms = alignment(probe.output)
        share = terms.sum() / total
        standard_error = (terms - share * strengths).norm() / total
        # Truncation shrinks all rows alike, and a small fault can point the same way.
        shrunk = probe.expected * (1 - _TRUNCATION * probe.precision.result.roundoff)
        beyond_truncation = share - (alignment(shrunk).sum() / total).clamp(min=0)
        if not (0.7 < share < 1.3 and beyond_truncation > _STANDARD_ERRORS * standard_error):
            return False
        # Rows with alike logits round alike, which can look systematic.
        emulated = emulation.coarse_outputs(
            probe.problem, probe.cells, probe.precision, truncating=False
        )
        return all(abs(alignment(output).sum() / total) < 0.4 for output in emulated)


class _NoiseModel(NamedTuple):
    """The covariance of coarse rounding noise in `n` cells."""

    heads: Tensor  # [n]: places in the probe
    rows: Tensor  # [n]
    roots: Tensor  # [n, Dv, Dv]: the Cholesky factors of the covariances
    by_scale: Tensor  # [n, Dv]: how each row moves with the logarithm of the scale

    def of(self, x: Tensor) -> Tensor:
        """Pick `[n, ...]` from `[h, r, ...]`."""
        return x[self.heads, self.rows]

    def where(self, is_kept: Tensor) -> "_NoiseModel":
        return _NoiseModel(*(x[is_kept] for x in self))

    def in_units(self, error: Tensor) -> Tensor:
        """Whiten `error`, `[n, Dv]`, into standard deviations along independent directions."""
        return torch.linalg.solve_triangular(self.roots, error[..., None], upper=False)[..., 0]


class CoarseNoise:
    """The noise of a coarse kernel in the probe's worst cells, as a normal distribution."""

    def __init__(self, probe: CellComparison) -> None:
        self._probe = probe

    @cached_property
    def leaves_a_cell_unexplained(self) -> bool:
        """Whether some cell is enough worse than another for a search to find a fault in it."""
        model = self._model
        if model is None:
            return False
        error = model.in_units(model.of(self._probe.output - self._probe.expected))
        squares = error.square().sum(-1)
        usual = squares.min() if len(squares) > 1 else 0
        return bool(squares.max() - usual > _EVIDENCE)

    def cannot_mimic(self, fault: Fault[Problem], expected: Tensor, scope: Tensor) -> bool:
        """Whether the output follows `expected`, `[h, r, Dv]`, too closely for rounding."""
        if self._model is None:
            return False
        probe = self._probe
        model = self._model.where(self._model.of(scope))
        # The scale's own fit already discounts what a rounded constant explains.
        whiten = _Whitener(probe, model, shares_scale=fault.cause != "scale")
        error = whiten(probe.output)
        shift = whiten(expected)
        evidence = error.square().sum() - (error - shift).square().sum()
        per_value = _PER_PICKED_VALUE if fault.min_cells is None else _PER_FITTED_VALUE
        needed = _EVIDENCE + per_value * fault.num_fitted
        if not evidence > needed:
            return False
        # Alike logits round alike, so the noise can be larger than its formula.
        direction = shift / shift.norm()
        emulated = torch.stack([whiten(output) @ direction for output in self._emulated])
        return bool(evidence > needed * emulated.square().mean())

    @cached_property
    def _emulated(self) -> list[Tensor]:
        probe = self._probe
        return emulation.coarse_outputs(
            probe.problem, probe.cells, probe.precision, truncating=False
        )

    @cached_property
    def _model(self) -> _NoiseModel | None:
        """The noise of the worst cells, or None if there is none or it is linear in no cell."""
        probe = self._probe
        if probe.precision not in (BFLOAT16, FLOAT16) or probe.arithmetic.rounds_inputs:
            return None
        problem = probe.problem
        affordable = _MAX_ELEMENTS // (problem.num_keys * problem.value_size)
        num_cells = max(1, min(_MAX_CELLS, affordable))
        excess = probe.error / probe.tight
        heads = places_of_largest(excess.amax(dim=1), min(_MAX_HEADS, num_cells))
        rows = places_of_largest(excess[heads].amax(dim=0), num_cells // len(heads))

        cells = probe.cells
        chosen = Cells(cells.batch, cells.heads[heads.cpu()], cells.rows[rows.cpu()])
        parts = [
            _chunk_model(probe, chunk, heads[chunk.place.heads], rows[chunk.place.rows])
            for chunk in chunks(problem, chosen)
        ]
        model = _NoiseModel(*(torch.cat(field) for field in zip(*parts, strict=True)))
        return model if len(model.heads) else None


def _chunk_model(probe: CellComparison, chunk: Chunk, heads: Tensor, rows: Tensor) -> _NoiseModel:
    """Model one chunk's noise. `heads`, `[h]`, and `rows`, `[r]`, are its indices in the probe."""
    u = probe.precision.roundoff
    heads, rows = torch.meshgrid(heads, rows, indexing="ij")
    softmax = chunk.softmax()
    weights = softmax.weights[..., None]  # [h, r, c, 1]
    output = softmax.output[:, :, None]  # [h, r, 1, Dv]
    value = chunk.value[:, None]  # [h, 1, c, Dv]
    logit_errors = u * logit_noise(chunk, softmax).hypot(operand_noise(chunk))[..., None]
    logit_errors = logit_errors.where(weights > 0, 0)
    pulls = (value - output).mul_(weights)

    # Each of these holds, in its third axis, how one rounding moves the output.
    by_logit = pulls * (_TWO_ROUNDINGS * logit_errors)
    by_weight = value * (_TWO_ROUNDINGS * u * weights)
    by_gain = output * (_ONE_ROUNDING * u * _statistics(chunk, softmax))[..., None, None]
    covariance = by_logit.mT @ by_logit + by_weight.mT @ by_weight + by_gain.mT @ by_gain
    rest = (probe.tight + probe.coarse_terms.totals)[heads, rows, None] / _BUDGET
    by_channel = (_TWO_ROUNDINGS * u * softmax.output).square() + rest.square() / output.shape[-1]
    roots, has_failed = torch.linalg.cholesky_ex(covariance + by_channel.diag_embed())

    by_scale = (chunk.scores()[:, :, None] @ pulls)[:, :, 0]
    is_linear = (weights * logit_errors).sum(dim=(2, 3)) < _MAX_LOGIT_ERROR
    is_usable = is_linear & (has_failed == 0) & chunk.checkable & (chunk.num_visible > 1)
    return _NoiseModel(heads, rows, roots, by_scale).where(is_usable)


def _statistics(chunk: Chunk, softmax: Softmax) -> Tensor:
    """The size, `[h, r]`, of what rescales a row when rounded: the log-sum, and running sums."""
    log_sum = softmax.log_sum.abs()
    if chunk.position_bias is not None:
        log_sum = log_sum + chunk.position_bias
    return log_sum.hypot(1 + chunk.num_visible.double() / _KEYS_PER_SUM)


class _Whitener:
    """Maps an output, `[h, r, Dv]`, to its error in the model's cells, in units of their noise."""

    def __init__(self, probe: CellComparison, model: _NoiseModel, shares_scale: bool) -> None:
        self._model = model
        self._exact = model.of(probe.expected)
        self._shared: list[Tensor] = []  # Noise that moves all cells together.
        u = probe.precision.roundoff
        self._shared.append(self._in_units(_SHARED_GAIN * u * self._exact))
        if shares_scale:
            self._shared.append(self._in_units(_SHARED_SCALE * u * model.by_scale))

    def __call__(self, output: Tensor) -> Tensor:
        return self._in_units(self._model.of(output) - self._exact)

    def _in_units(self, error: Tensor) -> Tensor:
        """Whiten `[n, Dv]` errors to `[n * Dv]`, discounting the noise that cells share."""
        x = self._model.in_units(error).flatten()
        for shared in self._shared:
            square = shared.square().sum().clamp(min=1e-30)
            x = x - shared * (shared @ x) / square * (1 - (1 + square).rsqrt())
        return x
