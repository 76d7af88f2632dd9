"""How far a sound kernel may move each row. docs/method.md derives every term and constant."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Chunk, Softmax
from vllm_toy.oracle.attention.rounding.arithmetic import Arithmetic
from vllm_toy.oracle.attention.rounding.logit_errors import operand_noise, output_shift

# One rounding has a standard deviation of about 0.42 units of roundoff, so this is about five.
_TIGHT_MARGIN = 2.0
# Units of accumulator roundoff by which a fast exponential may be off.
_EXP_ERROR = 16.0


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
    """It is treated exactly: when it has all the weight, errors in its logit cancel."""

    weight: Tensor  # [h, r]
    key_norm: Tensor  # [h, r]
    value_square: Tensor  # [h, r]
    pull: Tensor  # [h, r]: how far an error of 1 in its logit moves the row


def tight_budget(chunk: Chunk, softmax: Softmax, arithmetic: Arithmetic) -> TightBudget:
    """The budget of a kernel with float32 logits. To save a copy, it overwrites the weights."""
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
