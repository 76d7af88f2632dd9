"""The error that rounding may cause in each row. docs/method.md derives every term and constant.

The tight budget is for a sound kernel, which keeps its logits and sums in float32. The coarse
budget adds the shortcuts of a kernel that does not. The log-sum-exp has a pair of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact import Chunk, Softmax, chunks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.precision import Precision

# One rounding has a standard deviation of about 0.42 units of roundoff, so this is about five.
_TIGHT_MARGIN = 2.0
# Units of accumulator roundoff by which a fast exponential may be off.
_EXP_ERROR = 16.0

# Coarse kernels are assumed to round their running totals at most once per this many keys.
KEYS_PER_TILE = 64

# About five standard deviations of two roundings, in units of roundoff.
LOGIT_MARGIN = 3.0

# Units of accumulator roundoff by which a fast exponential and logarithm may be off.
_FUNCTION_ERROR = 32.0


@dataclass(frozen=True)
class Arithmetic:
    """What a sound kernel may round, and to which format."""

    precision: Precision
    rounds_inputs: bool = False  # The inputs are finer than the format that it worked in.
    output_roundings: float = 1

    @classmethod
    def of(
        cls, problem: Problem, precision: Precision, output_roundings: float = 1
    ) -> "Arithmetic":
        """The arithmetic of a kernel that solves `problem` in `precision`."""
        inputs: tuple[Tensor, ...] = (problem.query, problem.key, problem.value)
        if problem.kv_scales is not None and precision.is_float8:
            # A float8 product takes the stored keys and values as they are, and scales after.
            inputs = (problem.query,)
        holds_inputs = all(precision.holds(x) for x in inputs)
        return cls(precision, rounds_inputs=not holds_inputs, output_roundings=output_roundings)


def operand_noise(chunk: Chunk) -> Tensor:
    """The size of each logit's error, `[h, r, c]` in units of roundoff, if Q and K are rounded."""
    noise = chunk.query.square() @ chunk.key.square().mT
    noise.sqrt_().mul_(abs(chunk.scale))
    if chunk.softcap:
        slope_of_cap = 1 - (chunk.products() / chunk.softcap).square_()
        noise.mul_(slope_of_cap)
    if chunk.score_gain is not None:
        noise.mul_(chunk.score_gain[..., None])
    return noise


def distances_to_values(chunk: Chunk, output: Tensor) -> Tensor:
    """The distance from each row's output to each value, `norm(v_j - o)`: `[h, r, c]`."""
    squares = (-2 * output) @ chunk.value.mT
    squares.add_(chunk.value_squares[:, None])
    squares.add_(output.square().sum(-1, keepdim=True))
    return squares.clamp_(min=0).sqrt_()


def output_shift(chunk: Chunk, softmax: Softmax, half_width: Tensor) -> Tensor:
    """How far the output moves, `[h, r]`, if each logit is off by about `half_width`."""
    if chunk.hidden is not None:
        half_width = half_width.masked_fill(chunk.hidden, 0)
    distances = distances_to_values(chunk, softmax.output)
    first_order = vector_norm(softmax.weights * half_width * distances, dim=-1)

    # Past first order, a key gains on the top key by the worst case of both logits. Weights
    # are taken from the logits again, because one that underflowed can still gain.
    gain = 2 * (half_width + half_width.gather(-1, softmax.top_key))
    log_weights = chunk.logits().sub_(softmax.log_sum[..., None])
    reached = log_weights.add_(gain).clamp_(max=0).exp_()
    excess = reached.sub_(softmax.weights * gain.add_(1)).clamp_(min=0)
    excess.scatter_(-1, softmax.top_key, 0)
    # An average of values cannot end up further away than the furthest of them.
    furthest = (distances * (excess > 0)).amax(dim=-1)
    higher_order = vector_norm(excess.mul_(distances), dim=-1).minimum(furthest)
    return LOGIT_MARGIN * first_order + higher_order


class TightBudget(NamedTuple):
    allowed: Tensor  # [h, r]: the norm that a row's error may reach
    weight_squares: Tensor  # [h, r]: the sum of squared weights, which comes for free


class _Moments(NamedTuple):
    """Sums over all keys but the top one, each `[h, r]`.

    `p2_k2` is the sum of `p_j^2 norm(k_j)^2`, and so on.
    """

    p2: Tensor
    p2_v2: Tensor
    p2_k2: Tensor
    p2_k2_v2: Tensor


class _TopKey(NamedTuple):
    """The key with the largest weight.

    The budget treats it exactly, because errors in its logit cancel when it has all the weight.
    """

    weight: Tensor  # [h, r]
    key_norm: Tensor  # [h, r]
    value_square: Tensor  # [h, r]
    pull: Tensor  # [h, r]: how far an error of 1 in its logit moves the row


def tight_budget(chunk: Chunk, softmax: Softmax, arithmetic: Arithmetic) -> TightBudget:
    """The budget of a kernel with float32 logits. Overwrites `softmax.weights`, to save a copy."""
    precision = arithmetic.precision
    result = precision.result
    from_inputs: Tensor | float = 0.0
    if arithmetic.rounds_inputs:
        from_inputs = output_shift(chunk, softmax, precision.roundoff * operand_noise(chunk))

    size = vector_norm(softmax.output, dim=-1)
    mean_size = (softmax.weights @ chunk.value_squares.sqrt()[..., None])[..., 0]
    top = _top_key(chunk, softmax)
    rest = _moments(chunk, softmax)  # The weights are gone from here on.
    spread = (rest.p2_v2 + top.weight.square() * top.value_square).sqrt()

    from_output = result.roundoff * arithmetic.output_roundings * size
    from_weights = precision.roundoff * spread
    if arithmetic.rounds_inputs:  # The values are rounded as well as the weights.
        from_weights *= 2**0.5

    in_logits = _logit_errors(chunk, softmax, size, top, rest)
    in_sums = (chunk.num_visible.double().sqrt() + softmax.log_sum.abs()) * size.hypot(spread)
    in_sums += 2 * mean_size
    from_accumulator = precision.accumulator_roundoff * (in_logits + in_sums)

    independent = vector_norm(torch.stack([from_output, from_weights, from_accumulator]), dim=0)
    underflow = result.roundoff * result.tiny * softmax.output.shape[-1] ** 0.5
    return TightBudget(
        allowed=_TIGHT_MARGIN * (independent + underflow) + from_inputs,
        weight_squares=rest.p2 + top.weight.square(),
    )


def _top_key(chunk: Chunk, softmax: Softmax) -> _TopKey:
    weight = softmax.weights.gather(-1, softmax.top_key)[..., 0]
    value = chunk.value.gather(1, softmax.top_key.expand_as(softmax.output))
    return _TopKey(
        weight=weight,
        key_norm=chunk.key_squares.gather(1, softmax.top_key[..., 0]).sqrt(),
        value_square=value.square().sum(-1),
        pull=weight * vector_norm(value - softmax.output, dim=-1),
    )


def _moments(chunk: Chunk, softmax: Softmax) -> _Moments:
    p2 = softmax.weights.scatter_(-1, softmax.top_key, 0).square_()
    k2 = chunk.key_squares
    v2 = chunk.value_squares
    factors = torch.stack([torch.ones_like(k2), v2, k2, k2 * v2], dim=-1)
    return _Moments(*(p2 @ factors).unbind(-1))


def _logit_errors(
    chunk: Chunk, softmax: Softmax, size: Tensor, top: _TopKey, rest: _Moments
) -> Tensor:
    """How far float32 logits move each row, `[h, r]` in units of accumulator roundoff."""
    # The error of logit j is per_key * norm(k_j) + per_row.
    head_size = chunk.query.shape[-1]
    per_key = vector_norm(chunk.query, dim=-1) * abs(chunk.scale) * head_size**0.5
    if chunk.score_gain is not None:
        per_key = per_key * chunk.score_gain
    per_row = 2 * softmax.top_logit.abs() + _EXP_ERROR
    if chunk.position_bias is not None:
        per_row = per_row + chunk.position_bias

    rest_pull = rest.p2_v2.sqrt() + size * rest.p2.sqrt()
    rest_pull_by_key = rest.p2_k2_v2.sqrt() + size * rest.p2_k2.sqrt()
    pull = torch.hypot(rest_pull, top.pull)
    pull_by_key = torch.hypot(rest_pull_by_key, top.pull * top.key_norm)
    return per_key * pull_by_key + per_row * pull


class CoarseTerms(NamedTuple):
    """What each coarse shortcut could add to a row's error. All are `[h, r]`."""

    logits: Tensor  # Logits rounded to the working format.
    operands: Tensor  # Q or K rounded again after scaling.
    totals: Tensor  # Weights truncated, or the output accumulated in the working format.
    log_gain: Tensor  # Rounded softmax statistics rescale the whole row by up to exp of this.

    @property
    def through_logits(self) -> Tensor:
        return self.logits.hypot(self.operands)


def coarse_terms(problem: Problem, cells: Cells, precision: Precision) -> CoarseTerms:
    """The terms that the coarse budget adds to the tight one."""
    u = precision.result.roundoff
    logits = problem.empty(cells)
    operands = problem.empty(cells)
    totals = problem.empty(cells)
    log_gain = problem.empty(cells)
    for chunk in chunks(problem, cells):
        softmax = chunk.softmax()
        logits[chunk.place] = output_shift(chunk, softmax, logit_noise(chunk, softmax).mul_(u))
        operands[chunk.place] = output_shift(chunk, softmax, operand_noise(chunk).mul_(u))
        totals[chunk.place] = from_totals(chunk, softmax, precision)
        log_gain[chunk.place] = u * statistics_noise(chunk, softmax)
    return CoarseTerms(logits, operands, totals, log_gain)


def logit_noise(chunk: Chunk, softmax: Softmax) -> Tensor:
    """The size of each logit's error, `[h, r, c]` in units of roundoff, if it is rounded."""
    squares = chunk.products().square_()
    if chunk.softcap:
        squares *= 2.5
    if chunk.score_gain is not None:
        squares *= chunk.score_gain.square()[..., None]
        squares += chunk.scores().square_()
    if chunk.bias is not None:
        squares += chunk.bias.square()
    # Subtracting the top logit rounds too.
    squares += (chunk.logits() - softmax.top_logit[..., None]).square_().div_(2)
    if chunk.position_bias is not None:
        squares += chunk.position_bias.square()[..., None]
    return squares.sqrt_()


def _num_tiles(chunk: Chunk) -> Tensor:
    return chunk.num_visible.double() / KEYS_PER_TILE


def from_totals(chunk: Chunk, softmax: Softmax, precision: Precision) -> Tensor:
    """The error, `[h, r]`, from truncated weights and from running sums that are rounded."""
    size = vector_norm(softmax.output, dim=-1)
    spread = (softmax.weights.square() @ chunk.value_squares[..., None])[..., 0].sqrt()
    by_tile = precision.result.roundoff * (1 + _num_tiles(chunk).sqrt()) * size.hypot(spread)

    # Summed key by key, equal terms all round the same way, and large terms may cancel late.
    count = chunk.num_visible.double()
    mean_size = (softmax.weights @ chunk.value_squares.sqrt()[..., None])[..., 0]
    by_key = precision.accumulator_roundoff * (count / 2 * size + count.sqrt() / 2 * mean_size)
    return by_tile + by_key


def statistics_noise(chunk: Chunk, softmax: Softmax) -> Tensor:
    """The error of a rounded log-sum, `[h, r]` in units of roundoff."""
    size = softmax.log_sum.abs()
    if chunk.position_bias is not None:
        size += chunk.position_bias
    return 2 * size + _num_tiles(chunk) + 2


class LseBudget(NamedTuple):
    tight: Tensor  # [h, r]: with float32 logits
    coarse: Tensor  # [h, r]: with logits and sums in the working format


def lse_budget(
    chunk: Chunk, softmax: Softmax, arithmetic: Arithmetic, stored_as: Precision
) -> LseBudget:
    """How far rounding may move each row's log-sum-exp, which the kernel returned in `stored_as`.

    To first order it moves by the weighted mean of the logits' errors, and by the relative error of
    the sum. Both are taken at their worst, since one number has no channels to average over.
    """
    precision = arithmetic.precision
    count = chunk.num_visible.double()
    size = softmax.log_sum.abs()

    def mean(by_key: Tensor) -> Tensor:
        return (softmax.weights * by_key).sum(dim=-1)

    head_size = chunk.query.shape[-1]
    per_key = vector_norm(chunk.query, dim=-1) * abs(chunk.scale) * head_size**0.5
    in_products = per_key * mean(chunk.key_squares.sqrt()[:, None])
    logit_size = mean(chunk.products().abs_())
    if chunk.score_gain is not None:
        in_products *= chunk.score_gain
        logit_size *= chunk.score_gain
    logit_size += softmax.top_logit.abs()
    if chunk.position_bias is not None:
        logit_size += chunk.position_bias
    in_operands = LOGIT_MARGIN * mean(operand_noise(chunk))

    in_accumulator = in_products + 2 * (logit_size + size + count.sqrt()) + _FUNCTION_ERROR
    tight = precision.accumulator_roundoff * in_accumulator
    tight += precision.roundoff  # A kernel may sum the weights after it has rounded them.
    tight += 1.5 * stored_as.roundoff * size
    if arithmetic.rounds_inputs:
        tight += precision.roundoff * in_operands

    in_working_format = in_operands + 4 * logit_size + 2 * size + count / KEYS_PER_TILE + 2
    coarse = tight + precision.result.roundoff * in_working_format
    coarse += precision.accumulator_roundoff * count / 2
    return LseBudget(tight, coarse)
