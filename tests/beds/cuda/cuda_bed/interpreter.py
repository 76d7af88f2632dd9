"""Fits Triton's interpreter to vLLM's kernels, and spares it work that changes no result."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401 (for `_patch_lang` to see)
from triton.runtime import interpreter

_stock_patch_lang = interpreter._patch_lang
_stock_np_dtype = interpreter._get_np_dtype


def _range(*bounds, step=None, **hints):
    """A compiled loop counts with a tensor, and kernels call its methods."""
    steps = () if step is None else (step,)
    return map(interpreter._implicit_cvt, range(*bounds, *steps))


@functools.cache
def _patch_lang_for_good() -> None:
    _stock_patch_lang(_patch_lang)  # It patches those of `tl` and `core` that a function can see.
    tl.range = _range


def _patch_lang(function):
    """The stock one patches all of `tl` anew for each call of a helper within a kernel."""
    _patch_lang_for_good()
    return interpreter._LangPatchScope()


_np_dtypes: dict[str, np.dtype] = {}


def _np_dtype(dtype: tl.dtype) -> np.dtype:
    """The stock one builds its table on every call."""
    scalar = dtype.scalar
    if scalar.name not in _np_dtypes:
        _np_dtypes[scalar.name] = _stock_np_dtype(scalar)
    return _np_dtypes[scalar.name]


def install() -> None:
    interpreter._patch_lang = _patch_lang
    interpreter._get_np_dtype = _np_dtype
    # A GPU looks for overflow in integer arithmetic only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
