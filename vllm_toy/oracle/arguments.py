"""Parses a user's arguments: keywords into a frozen spec, and arrays into torch tensors.

A spec is a frozen dataclass whose fields are made with `keyword`. Each parser takes the keyword's
name and its value, and raises an `InputError` that names the keyword.
"""

import contextlib
import dataclasses
import difflib
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, SupportsFloat, SupportsIndex, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.precision import working_precision

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Spec = TypeVar("Spec", bound="DataclassInstance")
Value = TypeVar("Value")

_PARSER = "parser"
_ALWAYS_STATED = "always stated"

LAYOUTS = ("BHLD", "BLHD", "BLD", "NHD")


def keyword(
    parser: Callable[[str, object], Value], default: Value, always_stated: bool = False
) -> Value:
    """Declare a field of a spec. `parser` gets the keyword's name and the user's value."""
    metadata = {_PARSER: parser, _ALWAYS_STATED: always_stated}
    return dataclasses.field(default=default, metadata=metadata)


def keywords_of(spec_type: "type[DataclassInstance]") -> list[str]:
    return [field.name for field in dataclasses.fields(spec_type)]


def refuse_unknown(
    given: Iterable[str],
    known: Iterable[str],
    other_names: Mapping[str, Collection[str]] | None = None,
) -> None:
    """Raise on a keyword that is not `known`, and suggest the one that was probably meant.

    `other_names` maps each of our keywords to its names in other libraries.
    """
    known = sorted(known)
    other_names = other_names or {}
    for name in given:
        if name not in known:
            meant = [ours for ours in known if name in other_names.get(ours, ())]
            close = meant or difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise InputError(f"unknown keyword {name!r}; {hint}")


def parse_keywords(spec_type: type[Spec], given: Mapping[str, object]) -> Spec:
    """Build a spec from keywords. A keyword whose value is None counts as left out."""
    refuse_unknown(given, keywords_of(spec_type))
    values = {}
    for field in dataclasses.fields(spec_type):
        value = given.get(field.name)
        if value is not None:
            parser = field.metadata.get(_PARSER)
            values[field.name] = value if parser is None else parser(field.name, value)
    return spec_type(**values)


def as_keywords(spec: "DataclassInstance") -> dict[str, object]:
    """Turn a spec back into keywords, without defaults unless they are `always_stated`."""
    keywords = {}
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        is_default = not isinstance(value, Tensor) and value == field.default
        if not is_default or field.metadata.get(_ALWAYS_STATED):
            keywords[field.name] = value
    return keywords


def integer(name: str, value: object, minimum: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(cast(SupportsIndex, value))
        is_in_range = abs(number) < 2**62 and (minimum is None or number >= minimum)
        if is_in_range and not isinstance(value, bool):
            return number
    bound = "" if minimum is None else f" of at least {minimum}"
    raise InputError(f"{name} must be a whole number{bound}, not {value!r}")


def count(name: str, value: object) -> int:
    return integer(name, value, minimum=1)


def real(name: str, value: object, positive: bool = False) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        number = float(cast(SupportsFloat, value))
        if math.isfinite(number) and (number > 0 or not positive):
            return number
    kind = "positive" if positive else "finite"
    raise InputError(f"{name} must be a {kind} number, not {value!r}")


def positive_real(name: str, value: object) -> float:
    return real(name, value, positive=True)


def flag(name: str, value: object) -> bool:
    try:
        is_flag = value in (True, False)
    except (RuntimeError, ValueError):  # An array, such as a mask under the wrong keyword.
        raise InputError(f"{name} must be True or False, not an array") from None
    if not is_flag:
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def indices(name: str, value: object) -> Tensor:
    x = as_tensor(name, value)
    is_whole = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    if x.numel() and not is_whole:
        raise InputError(f"{name} must hold whole numbers, not {x.dtype}")
    return x


def number_format(name: str, value: object) -> str:
    """Parse a dtype, or "tf32", into the format's name."""
    return working_precision(value, ()).name


def as_tensor(name: str, x: object) -> torch.Tensor:
    """Return `x` as a tensor on CUDA or the CPU. An HPU would turn float64 into float32."""
    if isinstance(x, torch.Tensor):
        return x.detach() if x.is_cuda or x.is_cpu else x.detach().cpu()
    try:
        array = np.asarray(x)
        if array.dtype.name == "bfloat16":  # From JAX or ml_dtypes.
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        # Torch takes only writable arrays in this machine's byte order, without negative strides.
        native = array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, native, ("C", "W")))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a torch tensor or a NumPy array of numbers") from None


def as_float_tensor(name: str, x: object) -> torch.Tensor:
    tensor = as_tensor(name, x)
    if not tensor.is_floating_point():
        raise InputError(f"{name} must hold floating-point numbers, not {tensor.dtype}")
    return tensor


def to_bhld(name: str, x: torch.Tensor, layout: str) -> torch.Tensor:
    """View `x`, whose axes are `layout`, as `[B, H, L, D]`."""
    if x.ndim != len(layout):
        raise InputError(f"{name} must be [{', '.join(layout)}], not {list(x.shape)}")
    match layout:
        case "BLHD":
            return x.transpose(1, 2)
        case "BLD":
            return x[:, None]
        case "NHD":
            return x.transpose(0, 1)[None]
    return x


def from_bhld(x: torch.Tensor, layout: str) -> torch.Tensor:
    """View `x`, `[B, H, L, D]`, with the axes of `layout`."""
    match layout:
        case "BLHD":
            return x.transpose(1, 2)
        case "BLD":
            return x[:, 0]
        case "NHD":
            return x[0].transpose(0, 1)
    return x
