"""Tells a loss of precision from a bug: the error must be what coarser arithmetic gives."""

import math
from collections.abc import Callable

from torch import Tensor

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.oracle.modules.judge import Thresholds, find_suspects, is_pure_gain
from vllm_toy.oracle.modules.row_errors import RowErrors, median
from vllm_toy.reference.noise import FLOAT16, Roundings

COARSER = Explanation(
    "coarser_dtype", "Its error is that of a kernel that keeps everything, logits too, in bfloat16."
)
SLIGHTLY_COARSER = Explanation(
    "coarser_dtype", "Its error is a little over what rounding explains, in most rows."
)

_WIDESPREAD = 0.5  # The share of the rows that are wrong.
_QUIET_SHARE = 0.25  # The rows below this quantile may be much quieter than the median one.
_QUIETER = 4.0
# Of a row's size. One rounding to float16 or TF32, the finest of the coarser formats, gives more.
_LEAST_ERROR = 0.6 * FLOAT16
_LONGER_SUMS = 4.0  # In multiples of the noise: what another order of float32's sums may give.
_OF_PRECISION = (
    NO_KNOWN_FAULT.cause,
    "coarser_dtype",
    "logits_low_precision",
    "softmax_low_precision",
    "rope_low_precision",
)


def is_just_coarse(
    errors: RowErrors,
    wrong: Tensor,
    roundings: Roundings,
    thresholds: Thresholds,
    measure_with: Callable[[Roundings], RowErrors],
    max_median: float = math.inf,
) -> bool:
    """Whether bfloat16 throughout explains the `wrong` rows of one point.

    `measure_with` replays the same rows under another noise. The noise cannot just be scaled,
    since a coarser router has more ties. Under it, the wrong rows stay within `max_median`.
    """
    coarse = roundings.coarser()
    if coarse == roundings or is_pure_gain(errors[wrong], roundings.of_ops):
        return False
    ratio = errors.ratio()
    in_phase = (errors.is_decode == errors.is_decode[wrong][0]) & ~ratio.isnan()
    if not is_widespread(ratio[in_phase], wrong[in_phase]):
        return False
    # An error far over float32's noise and under any other format's comes from a formula.
    is_too_fine = median(errors.relative_error(), wrong) < _LEAST_ERROR
    if is_too_fine and median(ratio, wrong) > _LONGER_SUMS:
        return False
    widened = measure_with(coarse)
    suspects = find_suspects(widened, thresholds, coarse.of_ops)
    left = median(widened.ratio(), wrong & ~suspects.excused)
    return not suspects.wrong.any() and not left > max_median


def is_widespread(ratio: Tensor, wrong: Tensor) -> bool:
    """Whether most rows are wrong, and about equally, as rounding leaves them."""
    if not ratio.isfinite().all() or not wrong.float().mean() > _WIDESPREAD:
        return False
    return bool(_QUIETER * ratio.quantile(_QUIET_SHARE) >= ratio.median())


def names_a_fault(explanation: Explanation) -> bool:
    return explanation.cause not in _OF_PRECISION
