"""How far two sound runs of one model drift apart. docs/parity.md has the measurements."""

import math

import torch

from vllm_toy.oracle.precision import TF32

# In float32, the order of summation matters more than the format.
_SMALLEST_ROUNDOFF = 2.0**-20
_FRESH_ERROR = 4.0
_GROWTH_BETWEEN_LAYERS = 3.0
_GROWTH_IN_ATTENTION = 6.0


def roundoff(*dtypes: torch.dtype, uses_tf32: bool = False) -> float:
    smallest = TF32.roundoff if uses_tf32 else _SMALLEST_ROUNDOFF
    return max(smallest, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))


def fresh_limit(unit: float, depth: int) -> float:
    """The relative difference that `depth` layers' roundings explain, as a random walk."""
    return _FRESH_ERROR * unit * math.sqrt(depth + 1)


def input_limit(unit: float, depth: int, earlier: float) -> float:
    """`earlier` is the largest difference in the `depth` layers before this one."""
    return max(fresh_limit(unit, depth), _GROWTH_BETWEEN_LAYERS * earlier)


def growth_in_attention(query: torch.Tensor, key: torch.Tensor) -> float:
    """How much attention magnifies a relative difference, from some `[rows, D]` of one head.

    The weights move by that difference times a typical logit, here at the usual scale.
    """
    typical_logit = float(_typical_norm(query) * _typical_norm(key)) / query.shape[1]
    return max(_GROWTH_IN_ATTENTION, typical_logit)


def _typical_norm(rows: torch.Tensor) -> torch.Tensor:
    finite = rows.double().nan_to_num(0, 0, 0)
    return finite.norm(dim=1).median()
