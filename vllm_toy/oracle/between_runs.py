"""How far two sound runs of one model drift apart. docs/method.md has the measurements."""

import math

import torch

from vllm_toy.oracle.precision import TF32

# In float32, the order of summation matters more than the format.
_SMALLEST_ROUNDOFF = 2.0**-20
_FRESH_ERROR = 4.0


def roundoff(*dtypes: torch.dtype, uses_tf32: bool = False) -> float:
    smallest = TF32.roundoff if uses_tf32 else _SMALLEST_ROUNDOFF
    return max(smallest, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))


def fresh_limit(unit: float, depth: int) -> float:
    """The relative difference that `depth` layers' roundings explain, as a random walk."""
    return _FRESH_ERROR * unit * math.sqrt(depth + 1)
