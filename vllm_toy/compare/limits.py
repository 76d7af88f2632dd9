"""How far a difference may grow between layers and in attention. See docs/parity.md."""

import torch

from vllm_toy.oracle.precision import drift_limit

_GROWTH_BETWEEN_LAYERS = 3.0
_GROWTH_IN_ATTENTION = 6.0
_GROWTH_IN_A_PART = 2.0
# A finding's error is over all its rows and heads, and a diff takes the worst head of a few rows.
_WORST_OVER_TYPICAL = 4.0
# With a quantised cache, Q, K and V may be kept as the kernel read them. This is E5M2's.
FLOAT8_ROUNDOFF = 2.0**-3


def input_limit(unit: float, depth: int, earlier: float) -> float:
    """`earlier` is the largest difference in the `depth` layers before this one."""
    return max(drift_limit(unit, depth), _GROWTH_BETWEEN_LAYERS * earlier)


def part_limit(limit_on_inputs: float, rows: int) -> float:
    """A part's output is small beside its input, and in a single row its terms may cancel."""
    return _GROWTH_IN_A_PART * (1 + rows**-0.5) * limit_on_inputs


def lost_precision(relative_error: float) -> float:
    """The difference that a check with this error and the verdict `precision_loss` explains."""
    return _WORST_OVER_TYPICAL * relative_error


def growth_in_attention(query: torch.Tensor, key: torch.Tensor) -> float:
    """How much attention magnifies a relative difference, from some `[rows, D]` of one head.

    The weights move by that difference times a typical logit, here at the usual scale.
    """
    typical_logit = float(_typical_norm(query) * _typical_norm(key)) / query.shape[1]
    return max(_GROWTH_IN_ATTENTION, typical_logit)


def _typical_norm(rows: torch.Tensor) -> torch.Tensor:
    finite = rows.double().nan_to_num(0, 0, 0)
    return finite.norm(dim=1).median()
