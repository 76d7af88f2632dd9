"""What a kernel loses if it splits the keys, and rounds each part's log-sum-exp."""

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Block

# Most of a row's weight lies in two or three parts.
_MAX_CUTS = 2


def error_after_merge(block: Block, output: Tensor, roundoff: float) -> float:
    """What is left of one cell's error at the cuts that explain most of it. `output` is `[Dv]`.

    All keys before a cut gain or lose weight together, by up to the rounding of two log-sums.
    """
    softmax = block.softmax()
    exact = softmax.output[0, 0]
    pulls = softmax.weights[0, 0, :, None] * (block.value[0] - exact)
    by_cut = pulls.cumsum(dim=0)  # [c, Dv]
    squares = by_cut.square().sum(dim=1).clamp(min=1e-300)
    limit = 2 * roundoff * float(softmax.log_sum.abs())
    left = output - exact
    for _ in range(_MAX_CUTS):
        gains = (by_cut @ left / squares).clamp(-limit, limit)
        candidates = left - gains[:, None] * by_cut
        left = candidates[vector_norm(candidates, dim=1).argmin()]
    return float(vector_norm(left))
