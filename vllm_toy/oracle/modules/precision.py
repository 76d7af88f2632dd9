"""What an error must look like to count as a loss of precision, in verify and in shadow mode."""

from torch import Tensor

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.reference.noise import FLOAT16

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


def is_widespread(ratio: Tensor, wrong: Tensor) -> bool:
    """Rounding hurts most rows, and about equally. `ratio` is each row's error over its noise."""
    if not ratio.isfinite().all() or wrong.float().mean() <= _WIDESPREAD:
        return False
    return bool(_QUIETER * ratio.quantile(_QUIET_SHARE) >= ratio.median())


def is_large_enough(relative_error: Tensor, ratio: Tensor) -> bool:
    """An error far over float32's noise and under any other format's comes from a formula."""
    return bool(relative_error.median() >= _LEAST_ERROR or ratio.median() <= _LONGER_SUMS)


def names_a_fault(explanation: Explanation) -> bool:
    return explanation.cause not in _OF_PRECISION
