"""How far rounding may move each row. docs/budget.md derives every term and constant."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.blocks import Block, Softmax
from vllm_toy.oracle.precision import Precision

# One rounding has a standard deviation of about 0.42 units of roundoff, so these are about five
# deviations of one rounding, and of two.
TIGHT_MARGIN = 2.0
COARSE_MARGIN = 3.0
# Units of accumulator roundoff by which a fast exponential may be off.
_EXP_ERROR = 16.0
# Coarse kernels are assumed to round their running totals at most once per this many keys.
KEYS_PER_TILE = 64


@dataclass(frozen=True)
class Arithmetic:
    """What a sound kernel is entitled to round."""

    precision: Precision
    rounds_inputs: bool = False  # The inputs are finer than the format that it worked in.
    output_roundings: int = 1


def _swing(block: Block, softmax: Softmax, half_width: Tensor) -> Tensor:
    """How far the output moves, `[h, r]`, if each logit is off by about `half_width`."""
    weights, output = softmax.weights, softmax.output
    distances = (-2 * output) @ block.value.mT
    distances.add_(block.value_squares[:, None]).add_(output.square().sum(-1, keepdim=True))
    distances = distances.clamp_(min=0).sqrt_()
    half_width = half_width if block.hidden is None else half_width.masked_fill(block.hidden, 0)
    first_order = vector_norm(weights * half_width * distances, dim=-1)

    # Past first order, a key gains on the top key by the worst case of both logits. Weights
    # are taken from the logits again, because one that underflowed can still gain.
    gain = 2 * (half_width + half_width.gather(-1, softmax.top_key))
    reached = block.logits().sub_(softmax.log_sum[..., None]).add_(gain).clamp_(max=0).exp_()
    excess = reached.sub_(weights * gain.add_(1)).clamp_(min=0).scatter_(-1, softmax.top_key, 0)
    # An average of values cannot end up further away than the furthest of them.
    furthest = (distances * (excess > 0)).amax(dim=-1)
    return COARSE_MARGIN * first_order + vector_norm(excess.mul_(distances), dim=-1).minimum(
        furthest
    )


def _operand_noise(block: Block) -> Tensor:
    """The size of each logit's error, in units of roundoff, if Q and K are rounded."""
    noise = (block.query.square() @ block.key.square().mT).sqrt_().mul_(abs(block.scale))
    return noise.mul_(1 - (block.scores() / block.softcap).square_()) if block.softcap else noise


def tight_budget(block: Block, softmax: Softmax, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """Return the budget of a kernel with float32 logits, and the sum of squared weights.

    Both are `[h, r]`. To save a copy, this overwrites `softmax.weights`.
    """
    precision = arithmetic.precision
    from_inputs: Tensor | float = 0.0
    if arithmetic.rounds_inputs:
        from_inputs = _swing(block, softmax, precision.roundoff * _operand_noise(block))

    weights, output, top_key = softmax.weights, softmax.output, softmax.top_key
    key_squares, value_squares = block.key_squares, block.value_squares
    mean_size = (weights @ value_squares.sqrt()[..., None])[..., 0]
    top_weight = weights.gather(-1, top_key)[..., 0]
    top_value = block.value.gather(1, top_key.expand_as(output))
    top_key_square = key_squares.gather(1, top_key[..., 0])
    # The top key is treated exactly: when it has all the weight, errors in its logit cancel.
    moments = torch.stack(
        [torch.ones_like(key_squares), value_squares, key_squares, key_squares * value_squares], -1
    )
    p2, p2_v2, p2_k2, p2_k2_v2 = (weights.scatter_(-1, top_key, 0).square_() @ moments).unbind(-1)
    size = vector_norm(output, dim=-1)
    spread = (p2_v2 + top_weight.square() * top_value.square().sum(-1)).sqrt()
    top_pull = top_weight * vector_norm(top_value - output, dim=-1)

    # The error of logit j, in units of accumulator roundoff, is per_key * |k_j| + per_row.
    per_key = vector_norm(block.query, dim=-1) * abs(block.scale) * block.query.shape[-1] ** 0.5
    per_row = 2 * softmax.top_logit.abs() + _EXP_ERROR
    if block.position_bias is not None:
        per_row = per_row + block.position_bias
    from_logits = per_key * torch.hypot(
        p2_k2_v2.sqrt() + size * p2_k2.sqrt(), top_pull * top_key_square.sqrt()
    ) + per_row * torch.hypot(p2_v2.sqrt() + size * p2.sqrt(), top_pull)
    from_sums = (block.num_visible.double().sqrt() + softmax.log_sum.abs()) * size.hypot(spread)
    from_sums += 2 * mean_size

    result = precision.result
    terms = [
        result.roundoff * arithmetic.output_roundings * size,
        precision.roundoff * spread * (2**0.5 if arithmetic.rounds_inputs else 1),
        precision.accumulator_roundoff * (from_logits + from_sums),
    ]
    underflow = result.roundoff * result.tiny * output.shape[-1] ** 0.5
    budget: Tensor = TIGHT_MARGIN * (vector_norm(torch.stack(terms), dim=0) + underflow)
    return budget + from_inputs, p2 + top_weight.square()


class Exposure(NamedTuple):
    """What each coarse shortcut could add to a row's error. All are `[h, r]`."""

    logits: Tensor  # Logits rounded to the working format.
    operands: Tensor  # Q or K rounded again after scaling.
    totals: Tensor  # Weights truncated, or the output accumulated in the working format.
    log_gain: Tensor  # Rounded softmax statistics rescale the whole row by up to exp of this.


def exposure(block: Block, softmax: Softmax, arithmetic: Arithmetic) -> Exposure:
    precision = arithmetic.precision
    u = precision.result.roundoff
    logit_sizes = block.scores().square_().mul_(2.5 if block.softcap else 1)
    if block.bias is not None:
        logit_sizes += block.bias.square()
    position_bias = 0 if block.position_bias is None else block.position_bias
    # Subtracting the top logit rounds too.
    logit_sizes += (block.logits() - softmax.top_logit[..., None]).square_().div_(2)
    logit_sizes += torch.as_tensor(position_bias).square()[..., None]

    size = vector_norm(softmax.output, dim=-1)
    spread = (softmax.weights.square() @ block.value_squares[..., None])[..., 0].sqrt()
    mean_size = (softmax.weights @ block.value_squares.sqrt()[..., None])[..., 0]
    count = block.num_visible.double()
    tiles = count / KEYS_PER_TILE
    totals = u * (1 + tiles.sqrt()) * size.hypot(spread)
    # Summed key by key, equal terms all round the same way, and large terms may cancel late.
    totals += precision.accumulator_roundoff * (count / 2 * size + count.sqrt() / 2 * mean_size)
    return Exposure(
        logits=_swing(block, softmax, logit_sizes.sqrt_().mul_(u)),
        operands=_swing(block, softmax, _operand_noise(block).mul_(u)),
        totals=totals,
        log_gain=u * (2 * (softmax.log_sum.abs() + position_bias) + tiles + 2),
    )


def error_after_gain(output: Tensor, expected: Tensor, log_gain: Tensor) -> Tensor:
    """The error, `[h, r]`, that remains once each row is rescaled as far as allowed."""
    limit = log_gain.clamp(max=30).exp()
    gain = (output * expected).sum(-1) / expected.square().sum(-1)
    gain = gain.nan_to_num_(1).clamp(1 / limit, limit)
    error = vector_norm(output - gain[..., None] * expected, dim=-1) / gain.clamp(min=1)
    return error.nan_to_num_(torch.inf, torch.inf)
