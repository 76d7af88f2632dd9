"""How far rounding may move each row's log-sum-exp.

To first order it moves by the weighted mean of the logits' errors, and by the relative error of
the sum. Both are taken at their worst, since one number has no channels to average over.
"""

from typing import NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Chunk, Softmax
from vllm_toy.oracle.attention.rounding.arithmetic import Arithmetic
from vllm_toy.oracle.attention.rounding.coarse_budget import KEYS_PER_TILE
from vllm_toy.oracle.attention.rounding.logit_errors import LOGIT_MARGIN, operand_noise
from vllm_toy.oracle.precision import Precision

# Units of accumulator roundoff by which a fast exponential and logarithm may be off.
_FUNCTION_ERROR = 32.0


class LseBudget(NamedTuple):
    tight: Tensor  # [h, r]: with float32 logits
    coarse: Tensor  # [h, r]: with logits and sums in the working format


def lse_budget(
    chunk: Chunk, softmax: Softmax, arithmetic: Arithmetic, stored_as: Precision
) -> LseBudget:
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
