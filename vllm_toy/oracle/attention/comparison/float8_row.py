"""Finds a wrong scale in one decode row of a kernel that rounds its weights to float8.

That rounding makes the row's budget wide enough to hide 1.5 times the scale. But it moves each
weight by at most one roundoff, which bounds the error along any direction, even if all weights
round alike. A row fails if it breaks that bound and another scale explains it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.exact import Chunk, Softmax, chunks
from vllm_toy.oracle.attention.rounding.budgets import logit_noise, operand_noise
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.precision import Precision

# The direction is chosen from the heaviest keys. The bound along it counts every key.
_HEAVY_KEYS = 128
_REFINEMENTS = 3
# Room for sums that are kept in 16 bits, in roundoffs of that format.
_SUM_ROUNDINGS = 2
# Factors of the scale to try: from a quarter to 4 times, 3.5% apart.
_OCTAVES = 2
_NUM_FACTORS = 81
# A factor explains the row if it leaves at most this share of the squared error.
_REMAINING = 0.25


class _RoundingBounds(NamedTuple):
    """The most that rounding can change in one row of `h` heads."""

    value: Tensor  # [h, c, Dv]
    weights: Tensor  # [h, c]: of each weight
    gain: Tensor  # [h, Dv]: how the row moves if the sum is that of the rounded weights
    channels: Tensor  # [h, Dv]

    def moves(self) -> Tensor:
        """How each rounding moves the row, `[h, n, Dv]`. Light keys count towards the channels."""
        heavy = self.weights.topk(min(_HEAVY_KEYS, self.weights.shape[1]))
        by_key = self.value.take_along_dim(heavy.indices[..., None], 1) * heavy.values[..., None]
        light = self.weights.scatter(-1, heavy.indices, 0)
        by_light_keys = (light.square()[:, None] @ self.value.square())[:, 0].sqrt()
        by_channel = by_light_keys.hypot(self.channels)
        by_channel += 1e-4 * by_channel.amax(-1, keepdim=True) + 1e-100  # Some may be zero.
        return torch.cat([by_key, self.gain[:, None], by_channel.diag_embed()], dim=1)

    def along(self, direction: Tensor) -> Tensor:
        """The bound, `[h]`, on the product of the error with `direction`, `[h, Dv]`."""
        by_weights = self.weights * (self.value @ direction[..., None])[..., 0].abs()
        by_gain = (self.gain * direction).sum(-1).abs()
        return by_weights.sum(-1) + by_gain + (self.channels * direction.abs()).sum(-1)


@dataclass(frozen=True)
class Float8Row:
    """The heads of one decode row that only a wrong scale explains."""

    ratio: Tensor  # [B, H, 1] on the CPU: the error over its bound in heads that fail, else 0
    factor: float | None  # Of the scale, in the worst of them.

    @classmethod
    def run(cls, scan: Scan) -> "Float8Row":
        problem = scan.problem
        ratio = torch.zeros_like(scan.ratio)
        factors = torch.ones_like(ratio)
        for batch in range(problem.batch_size):
            for chunk in chunks(problem, problem.cells(batch, scan.rows)):
                got = chunk.cells.of(scan.output)[:, 0].double()
                exact = chunk.softmax()
                error = got - exact.output[:, 0]
                bounds = _rounding_bounds(chunk, exact, scan.arithmetic.precision)
                moves = bounds.moves()
                direction = _worst_direction(error, moves)
                excess = (direction * error).sum(-1) / bounds.along(direction)
                is_beyond = chunk.checkable[:, 0] & (excess > 1)
                if is_beyond.any():
                    fit = _fit_scale(chunk, got, moves)
                    excess = excess.where(is_beyond & (fit.remaining <= _REMAINING), 0)
                    ratio[batch][chunk.place] = excess[:, None].cpu()
                    factors[batch][chunk.place] = fit.factor[:, None].cpu()
        return cls(ratio, float(factors.flatten()[ratio.argmax()]) if ratio.any() else None)

    def diagnosis(self) -> Diagnosis:
        if self.factor is None:
            return JUST_ROUNDING
        evidence = (
            "The weights are further off than their rounding to float8 can put them. "
            f"Likely cause: {self.factor:.2g} times the right scale."
        )
        return Diagnosis(Verdict.BUG, [Explanation("scale", evidence)])


def _rounding_bounds(chunk: Chunk, exact: Softmax, precision: Precision) -> _RoundingBounds:
    weights = exact.weights[:, 0]
    result = precision.result
    # Weights are rounded relative to the largest so far, and small ones underflow.
    smallest_normal = precision.tiny * weights.amax(dim=-1, keepdim=True)
    rounding = (precision.roundoff * weights.maximum(smallest_normal)).minimum(weights)
    # Logits in 16 bits lose precision, and are no bug.
    logit_errors = result.roundoff * (logit_noise(chunk, exact) + operand_noise(chunk))[:, 0]
    of_weights = rounding + (weights * logit_errors.expm1()).where(weights > 0, 0)
    sizes = (exact.weights @ chunk.value.abs())[:, 0]
    return _RoundingBounds(
        value=chunk.value,
        weights=of_weights,
        gain=of_weights.sum(-1, keepdim=True) * exact.output[:, 0],
        channels=_SUM_ROUNDINGS * result.roundoff * sizes,
    )


def _solve(covariance: Tensor, error: Tensor) -> Tensor:
    """Solve for `error`, `[h, Dv]`. A row that is not finite gives NaN, and does not raise."""
    return torch.linalg.solve_ex(covariance, error[..., None]).result[..., 0]


def _worst_direction(error: Tensor, moves: Tensor) -> Tensor:
    """The direction in which `error`, `[h, Dv]`, most exceeds its bound.

    Found by reweighted least squares.
    """
    direction = _solve(moves.mT @ moves, error)
    for _ in range(_REFINEMENTS):
        shares = (moves @ direction[..., None]).abs()
        shares += 0.01 * shares.amax(dim=1, keepdim=True)
        direction = _solve(moves.mT @ (moves / shares), error)
    return direction


class _ScaleFit(NamedTuple):
    factor: Tensor  # [h]
    remaining: Tensor  # [h]: the share of the squared error that it leaves


def _fit_scale(chunk: Chunk, got: Tensor, moves: Tensor) -> _ScaleFit:
    covariance = moves.mT @ moves

    def error_at(factor: float) -> Tensor:
        error = got - replace(chunk, scale=factor * chunk.scale).softmax().output[:, 0]
        return (error * _solve(covariance, error)).sum(-1)

    factors = torch.logspace(-_OCTAVES, _OCTAVES, _NUM_FACTORS, base=2, device=got.device)
    best = torch.stack([error_at(factor) for factor in factors.tolist()]).min(dim=0)
    return _ScaleFit(factors[best.indices], best.values / error_at(1))
