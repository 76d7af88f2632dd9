"""What the shortcuts of a coarse kernel add to the tight budget. See docs/method.md."""

from typing import NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.blocks import chunks
from vllm_toy.oracle.attention.exact.formula import Chunk, Softmax
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding.logit_errors import operand_noise, output_shift
from vllm_toy.oracle.precision import Precision

# Coarse kernels are assumed to round their running totals at most once per this many keys.
KEYS_PER_TILE = 64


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
