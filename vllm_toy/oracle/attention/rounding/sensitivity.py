"""How far each coarse shortcut, taken alone, would move each row.

The coarse budget is an upper bound on all shortcuts together. These are estimates, each good up
to a factor that is the same in every row of a kernel, so one row's error predicts another's.
An error is split into two parts: the one along the exact output, and the one across it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize, pad

from vllm_toy.oracle.attention.exact import Chunk, Softmax
from vllm_toy.oracle.attention.rounding.budgets import (
    KEYS_PER_TILE,
    distances_to_values,
    from_totals,
    operand_noise,
    statistics_noise,
)
from vllm_toy.oracle.precision import Precision

# Values resemble each other, so noise is never taken to spread over more directions than this.
_MAX_FREEDOM = 4.0

# How often one of the two cuts is moved to its best place, given the other.
_CUT_ROUNDS = 4
# Two log-sums are rounded at a cut.
MAX_CUT_SHIFT = 2.0


class Sensitivity(NamedTuple):
    """The error that a shortcut would cause, along the exact output and across it.

    Each field is `[..., 2]` for one shortcut, and `[..., 2, K]` for K of them.
    """

    size: Tensor  # The root mean square of that part of the error.
    aligned: Tensor  # The same for its component in the direction of the kernel's error.
    freedom: Tensor  # The number of directions that it spreads over.
    logit_error: Tensor  # Where this nears 1, the row moves further than `size` says.


def along_and_across(error: Tensor, exact: Tensor) -> Tensor:
    """Split `error`, `[..., Dv]`, into `[..., 2, Dv]`: along `exact`, and across it."""
    unit = normalize(exact, dim=-1, eps=1e-300)
    along = unit * (error * unit).sum(-1, keepdim=True)
    return torch.stack([along, error - along], dim=-2)


def by_shortcut(chunk: Chunk, output: Tensor, precision: Precision) -> Sensitivity:
    """Each shortcut's sensitivity, `[h, r, 2, K]`, given the kernel's `output`, `[h, r, Dv]`."""
    softmax = chunk.softmax()
    pulls = _LogitGradients(chunk, softmax, output, precision.result)
    each = [*pulls.of_logits(), *_of_sums(chunk, softmax, precision)]
    return Sensitivity(*(torch.stack(field, dim=-1) for field in zip(*each, strict=True)))


def of_emulated(errors: Tensor, error: Tensor, exact: Tensor) -> Sensitivity:
    """The sensitivity, `[h, r, 2, 1]`, that emulated kernels' `errors`, `[n, h, r, Dv]`, show."""
    emulated = along_and_across(errors, exact)
    directions = normalize(along_and_across(error, exact), dim=-1, eps=1e-300)
    size = emulated.square().sum(-1).mean(0).sqrt()[..., None]
    aligned = (emulated * directions).sum(-1).square().mean(0).sqrt()[..., None]
    freedom = (size / aligned).square().nan_to_num(1).clamp(1, _MAX_FREEDOM)
    return Sensitivity(size, aligned, freedom, torch.zeros_like(size))


class _LogitGradients:
    """Turns errors in logits into errors in rows, by the gradient `p_j (v_j - o)` of logit `j`."""

    def __init__(self, chunk: Chunk, softmax: Softmax, output: Tensor, result: Precision) -> None:
        self._chunk = chunk
        self._softmax = softmax
        self._result = result
        exact = softmax.output
        across = along_and_across(output - exact, exact)[..., 1, :]
        self._along = self._towards(exact)  # [h, r, c], like the next two
        self._aligned = self._towards(across)
        lengths = distances_to_values(chunk, exact).mul_(softmax.weights)
        self._across_squares = lengths.square_().sub_(self._along.square()).clamp_(min=0)

    def of_logits(self) -> Iterator[Sensitivity]:
        chunk = self._chunk
        u = self._result.roundoff
        products = chunk.products()
        if chunk.score_gain is not None:
            products *= chunk.score_gain[..., None]
        yield self._independent(u * products)
        logits = chunk.logits().nan_to_num_(neginf=0)
        if chunk.bias is not None or chunk.score_mod is not None:
            yield self._independent(u * logits)
        yield self._independent(u * (logits - self._softmax.top_logit[..., None]))
        yield self._independent(u * operand_noise(chunk))
        yield self._of_query()
        yield self._of_scale(u * products)
        if chunk.bias is not None:  # It can be exact in some heads and not in others.
            yield self._independent(self._result.round(chunk.bias) - chunk.bias)
            if chunk.position_bias is not None:
                by_position = chunk.bias + chunk.position_bias[..., None]
                yield self._independent(self._result.round(by_position) - by_position)

    def _towards(self, direction: Tensor) -> Tensor:
        unit = normalize(direction, dim=-1, eps=1e-300)
        offsets = unit @ self._chunk.value.mT - (unit * self._softmax.output).sum(-1, keepdim=True)
        return offsets.mul_(self._softmax.weights)

    def _independent(self, errors: Tensor) -> Sensitivity:
        """The sensitivity to independent errors in the logits, of sizes `[h or 1, r, c]`."""
        weights = self._softmax.weights
        errors = errors.abs().where(weights > 0, 0)
        along = vector_norm(self._along * errors, dim=-1)
        squares = self._across_squares * errors.square()
        across = squares.sum(-1).sqrt()
        freedom = (across.square() / vector_norm(squares, dim=-1)).square()
        return Sensitivity(
            size=_pair(along, across),
            aligned=_pair(along, vector_norm(self._aligned * errors, dim=-1)),
            freedom=_pair(torch.ones_like(along), freedom.nan_to_num(1).clamp(1, _MAX_FREEDOM)),
            logit_error=_pair(*[(weights * errors).sum(-1)] * 2),
        )

    def _of_query(self) -> Sensitivity:
        """The sensitivity to rounding Q alone. All keys share that error, so their mean cancels."""
        chunk = self._chunk
        errors = chunk.query * (self._result.roundoff * chunk.scale)  # [h, r, D]
        if chunk.score_gain is not None:
            errors = errors * chunk.score_gain[..., None]
        slope = 1 - (chunk.products() / chunk.softcap).square_() if chunk.softcap else 1.0
        mean_key = self._softmax.weights @ chunk.key
        squares = errors.square() @ chunk.key.square().mT
        squares -= 2 * (errors.square() * mean_key) @ chunk.key.mT
        squares += (errors * mean_key).square().sum(-1, keepdim=True)
        found = self._independent(squares.clamp_(min=0).sqrt_() * slope)
        along, aligned = (
            vector_norm((pulls * slope) @ chunk.key * errors, dim=-1)
            for pulls in (self._along, self._aligned)
        )
        size = _pair(along, found.size[..., 1].maximum(aligned))
        return found._replace(size=size, aligned=_pair(along, aligned))

    def _of_scale(self, errors: Tensor) -> Sensitivity:
        """The sensitivity to a rounded scale, which moves all logits by `errors`, `[h, r, c]`."""
        softmax = self._softmax
        shifts = softmax.weights * errors.where(softmax.weights > 0, 0)
        moved = shifts @ self._chunk.value - shifts.sum(-1, keepdim=True) * softmax.output
        size = vector_norm(along_and_across(moved, softmax.output), dim=-1)
        aligned = _pair(size[..., 0], (self._aligned * errors).sum(-1).abs())
        return Sensitivity(size, aligned, torch.ones_like(size), torch.zeros_like(size))


def _of_sums(chunk: Chunk, softmax: Softmax, precision: Precision) -> Iterator[Sensitivity]:
    """The sensitivities to rounded softmax statistics and running sums."""
    result = precision.result
    length = vector_norm(softmax.output, dim=-1)
    step = result.roundoff * length
    yield _rescaling(step * softmax.log_sum.abs())
    yield _rescaling(step * softmax.top_logit.abs())
    if chunk.position_bias is not None:
        yield _rescaling(step * statistics_noise(chunk, softmax))
    if chunk.sinks is not None:
        share = (chunk.sinks - softmax.log_sum).exp()
        yield _rescaling(length * share * (result.round(chunk.sinks) - chunk.sinks).abs())

    totals = from_totals(chunk, softmax, precision)
    lost = length * _weight_lost_in_sums(softmax.weights, result.roundoff)
    for size in (totals, totals + lost):
        yield _rescaling(size)
        across = _pair(torch.zeros_like(size), size)
        freedom = torch.full_like(across, _MAX_FREEDOM)
        yield Sensitivity(across, across / _MAX_FREEDOM, freedom, torch.zeros_like(across))


def _weight_lost_in_sums(weights: Tensor, roundoff: float) -> Tensor:
    """The weight, `[h, r]`, of the tiles that are too light to change a rounded running sum."""
    size = KEYS_PER_TILE
    tiles = pad(weights, (0, -weights.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1)
    return tiles.where(tiles < roundoff * tiles.cumsum(-1), 0).sum(-1)


def _rescaling(size: Tensor) -> Sensitivity:
    along = _pair(size, torch.zeros_like(size))
    return Sensitivity(along, along, torch.ones_like(along), torch.zeros_like(along))


def _pair(along: Tensor, across: Tensor) -> Tensor:
    return torch.stack([along, across], dim=-1)


def shifts_by_cut(chunk: Chunk, roundoff: float) -> Tensor:
    """The error, `[c, Dv]`, that a split-KV kernel can give one cell by cutting after each key.

    Such a kernel rounds each part's log-sum-exp, so the keys before a cut gain one rounding of it.
    """
    softmax = chunk.softmax()
    pulls = softmax.weights[0, 0, :, None] * (chunk.value[0] - softmax.output[0, 0])
    return pulls.cumsum(dim=0).mul_(roundoff * float(softmax.log_sum.abs()))


def error_after_merge(error: Tensor, shifts: Tensor, limits: Tensor) -> Tensor:
    """What is left of one cell's `error`, `[Dv]`, at the two cuts that explain most of it.

    Most of a row's weight lies in two or three parts. A cut moves the cell by a multiple of its
    row of `shifts`, up to its entry of `limits`, `[c]`. Two cuts move a cell in much the same
    direction, so their multiples are fitted together.
    """
    squares = shifts.square().sum(dim=1).clamp(min=1e-300)
    matches = shifts @ error
    alone = (matches / squares).clamp(-limits, limits)
    candidates = error - alone[:, None] * shifts
    cut = vector_norm(candidates, dim=1).argmin()
    left = candidates[cut]
    for _ in range(_CUT_ROUNDS):
        overlaps = shifts @ shifts[cut]
        determinants = squares * squares[cut] - overlaps.square()
        first = ((matches[cut] * squares - matches * overlaps) / determinants).nan_to_num(0)
        first = first.clamp(-limits[cut], limits[cut])
        second = ((matches - first * overlaps) / squares).clamp(-limits, limits)
        candidates = error - first[:, None] * shifts[cut] - second[:, None] * shifts
        cut = vector_norm(candidates, dim=1).argmin()
        if vector_norm(candidates[cut]) < vector_norm(left):
            left = candidates[cut]
    return left
