"""What a kernel loses if it splits the keys, and rounds each part's log-sum-exp."""

from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.formula import Chunk

# How often one of the two cuts is moved to its best place, given the other.
_CUT_ROUNDS = 4
# Two log-sums are rounded at a cut.
MAX_CUT_SHIFT = 2.0


def shifts_by_cut(chunk: Chunk, roundoff: float) -> Tensor:
    """How one cell moves, `[c, Dv]`, if the keys up to each gain by one rounding of a log-sum."""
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
