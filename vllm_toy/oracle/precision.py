"""Number formats: their unit roundoff, rounding to them in float64, and a model's drift in them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from vllm_toy.errors import InputError

_EXPONENT_BITS = 0x7FF << 52
_SAMPLE_ELEMENTS = 2**16

_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "float8": "float8_e4m3fn",
    "float8_e4m3": "float8_e4m3fn",
}

# In float32, the order of summation matters more than the format.
_SMALLEST_ROUNDOFF = 2.0**-20
_DRIFT_MARGIN = 4.0


@dataclass(frozen=True)
class Precision:
    """A number format that a kernel may compute in."""

    name: str
    epsilon: float  # The gap between 1 and the next number.
    tiny: float  # The smallest normal number.
    truncates: bool = False

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return self.epsilon if self.truncates else self.epsilon / 2

    @property
    def is_float8(self) -> bool:
        return self.epsilon > BFLOAT16.epsilon

    @property
    def result(self) -> "Precision":
        """The format of results. Float8 is only ever an input to a matrix product."""
        return BFLOAT16 if self.is_float8 else self

    @property
    def accumulator_roundoff(self) -> float:
        """The roundoff of a kernel's sums, which are in float32 unless this format is finer."""
        # Against a float64 kernel, the reference's own rounding counts as much as the kernel's.
        return min(FLOAT32.roundoff, 2 * self.roundoff)

    def round(self, x: torch.Tensor, truncate: bool = False) -> torch.Tensor:
        """Round float64 `x` to this format. Underflow is modelled and overflow is not."""
        power_of_two = (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
        gap = power_of_two.clamp_(self.tiny, 1e300).mul_(self.epsilon)
        steps = x / gap
        whole_steps = steps.trunc_() if truncate else steps.round_()
        return whole_steps.mul_(gap)

    def holds(self, x: torch.Tensor) -> bool:
        """Whether the finite values in a spread-out sample of `x` are exact in this format."""
        if of_dtype(x.dtype).name == self.name:
            return True
        step = max(1, x.numel() // _SAMPLE_ELEMENTS)
        sample = x[..., ::step, :].double().nan_to_num(0, 0, 0)
        return torch.equal(self.round(sample), sample)


def of_dtype(dtype: torch.dtype) -> Precision:
    info = torch.finfo(dtype)
    return Precision(str(dtype).removeprefix("torch."), info.eps, info.tiny)


FLOAT32 = of_dtype(torch.float32)
FLOAT16 = of_dtype(torch.float16)
BFLOAT16 = of_dtype(torch.bfloat16)
# Kernels either round their float32 operands to TF32 or just drop the low bits.
TF32 = Precision("tf32", FLOAT16.epsilon, FLOAT32.tiny, truncates=True)

_FORMATS = (
    FLOAT32,
    TF32,
    FLOAT16,
    BFLOAT16,
    of_dtype(torch.float64),
    of_dtype(torch.float8_e4m3fn),
    of_dtype(torch.float8_e5m2),
    of_dtype(torch.float8_e4m3fnuz),
)
_BY_NAME = {precision.name: precision for precision in _FORMATS}


def _named(declared: object) -> Precision:
    """The format of a torch or NumPy dtype, or of a name."""
    name = np.dtype(declared).name if isinstance(declared, type) else str(declared)
    name = name.lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _BY_NAME:
        raise InputError(f"dtype must be one of {', '.join(_BY_NAME)}, not {declared!r}")
    return _BY_NAME[name]


def working_precision(declared: object, tensors: Iterable[torch.Tensor]) -> Precision:
    """Return the coarsest of the tensors' formats and the one that the caller declared."""
    formats = [of_dtype(tensor.dtype) for tensor in tensors]
    if declared is not None:
        formats.insert(0, _named(declared))
    return max(formats, key=lambda precision: precision.roundoff)


def drift_roundoff(*dtypes: torch.dtype, uses_tf32: bool = False) -> float:
    """The unit roundoff that sets how far two runs of a model in these dtypes drift apart."""
    smallest = TF32.roundoff if uses_tf32 else _SMALLEST_ROUNDOFF
    return max(smallest, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))


def drift_limit(unit: float, depth: int) -> float:
    """The relative difference between two sound runs that rounding explains after `depth` layers.

    Errors of size `unit` add up as a random walk. docs/method.md has the measurements.
    """
    return _DRIFT_MARGIN * unit * math.sqrt(depth + 1)
