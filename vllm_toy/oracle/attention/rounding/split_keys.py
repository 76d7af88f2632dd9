"""What a kernel loses if it splits the keys, and rounds each part's log-sum-exp."""

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Block

# Most of a row's weight lies in two or three parts.
_MAX_CUTS = 2
# Two log-sums are rounded at a cut.
MAX_SHIFT = 2.0


def shifts_by_cut(block: Block, roundoff: float) -> Tensor:
    """How one cell moves, `[c, Dv]`, if the keys up to each gain by one rounding of a log-sum."""
    softmax = block.softmax()
    pulls = softmax.weights[0, 0, :, None] * (block.value[0] - softmax.output[0, 0])
    return pulls.cumsum(dim=0).mul_(roundoff * float(softmax.log_sum.abs()))


def error_after_merge(error: Tensor, shifts: Tensor, limits: Tensor) -> Tensor:
    """What is left of one cell's `error`, `[Dv]`, at the cuts that explain most of it.

    A cut moves the cell by a multiple of its row of `shifts`, up to its entry of `limits`, `[c]`.
    """
    squares = shifts.square().sum(dim=1).clamp(min=1e-300)
    for _ in range(_MAX_CUTS):
        multiples = (shifts @ error / squares).clamp(-limits, limits)
        candidates = error - multiples[:, None] * shifts
        error = candidates[vector_norm(candidates, dim=1).argmin()]
    return error
