"""What the shortcuts of a coarse kernel add to the tight budget. See docs/method.md."""

from typing import NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.blocks import blocks
from vllm_toy.oracle.attention.exact.formula import Block, Softmax
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding.logit_errors import operand_noise, swing
from vllm_toy.oracle.precision import Precision

# Coarse kernels are assumed to round their running totals at most once per this many keys.
KEYS_PER_TILE = 64


class Exposure(NamedTuple):
    """What each coarse shortcut could add to a row's error. All are `[h, r]`."""

    logits: Tensor  # Logits rounded to the working format.
    operands: Tensor  # Q or K rounded again after scaling.
    totals: Tensor  # Weights truncated, or the output accumulated in the working format.
    log_gain: Tensor  # Rounded softmax statistics rescale the whole row by up to exp of this.

    @property
    def through_logits(self) -> Tensor:
        return self.logits.hypot(self.operands)


def exposure(problem: Problem, cells: Cells, precision: Precision) -> Exposure:
    u = precision.result.roundoff
    logits = problem.empty(cells)
    operands = problem.empty(cells)
    totals = problem.empty(cells)
    log_gain = problem.empty(cells)
    for block in blocks(problem, cells):
        softmax = block.softmax()
        logits[block.place] = swing(block, softmax, logit_noise(block, softmax).mul_(u))
        operands[block.place] = swing(block, softmax, operand_noise(block).mul_(u))
        totals[block.place] = from_totals(block, softmax, precision)
        log_gain[block.place] = u * statistics_noise(block, softmax)
    return Exposure(logits, operands, totals, log_gain)


def logit_noise(block: Block, softmax: Softmax) -> Tensor:
    """The size of each logit's error, `[h, r, c]` in units of roundoff, if it is rounded."""
    squares = block.products().square_()
    if block.softcap:
        squares *= 2.5
    if block.score_gain is not None:
        squares *= block.score_gain.square()[..., None]
        squares += block.scores().square_()
    if block.bias is not None:
        squares += block.bias.square()
    # Subtracting the top logit rounds too.
    squares += (block.logits() - softmax.top_logit[..., None]).square_().div_(2)
    if block.position_bias is not None:
        squares += block.position_bias.square()[..., None]
    return squares.sqrt_()


def _num_tiles(block: Block) -> Tensor:
    return block.num_visible.double() / KEYS_PER_TILE


def from_totals(block: Block, softmax: Softmax, precision: Precision) -> Tensor:
    size = vector_norm(softmax.output, dim=-1)
    spread = (softmax.weights.square() @ block.value_squares[..., None])[..., 0].sqrt()
    by_tile = precision.result.roundoff * (1 + _num_tiles(block).sqrt()) * size.hypot(spread)

    # Summed key by key, equal terms all round the same way, and large terms may cancel late.
    count = block.num_visible.double()
    mean_size = (softmax.weights @ block.value_squares.sqrt()[..., None])[..., 0]
    by_key = precision.accumulator_roundoff * (count / 2 * size + count.sqrt() / 2 * mean_size)
    return by_tile + by_key


def statistics_noise(block: Block, softmax: Softmax) -> Tensor:
    """The error of a rounded log-sum, `[h, r]` in units of roundoff."""
    size = softmax.log_sum.abs()
    if block.position_bias is not None:
        size += block.position_bias
    return 2 * size + _num_tiles(block) + 2
