"""The C++ kernels, built once per process for this CPU and for every shape."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from vllm_toy.log import logger

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
# Sums may be reordered. Unlike -ffast-math, this keeps NaN, infinity and subnormals.
_FLAGS += ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]
_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}
_SCALARS: dict[type, type[ctypes.c_int64 | ctypes.c_double]] = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """Build the kernels, or return None. It takes seconds, so no copy is kept to go stale."""
    compiler = os.environ.get("CXX") or "c++"
    sources = [str(Path(__file__).with_name(name)) for name in ("native.cpp", "flash.cpp")]
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = os.path.join(folder, "native.so")
            command = [*shlex.split(compiler), *_FLAGS, *sources, "-o", target]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            return ctypes.CDLL(target)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        logger.warning(
            "vllm_toy could not build its CPU kernels with %r, and uses slower torch ops: %s",
            compiler,
            reason.strip()[-300:],
        )
        return None


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernels can take these tensors. Autograd and tracers cannot see into them."""
    dtype = tensors[0].dtype
    if torch.compiler.is_compiling() or dtype not in _DTYPES:
        return False
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    plain = all(type(x) is Tensor and x.is_cpu and x.dtype == dtype for x in tensors)
    return plain and not needs_grad and library() is not None


@functools.cache
def _kernel(name: str, dtype: torch.dtype, *kinds: type) -> Callable[..., None]:
    built = library()
    assert built is not None
    c_types = [_SCALARS.get(kind, ctypes.c_void_p) for kind in kinds]
    prototype = ctypes.CFUNCTYPE(None, *c_types)
    return prototype.in_dll(built, f"{name}_{_DTYPES[dtype]}")


def _run(name: str, x: Tensor, *arguments: Tensor | int | float) -> Tensor:
    """Call a kernel. Each takes an input, an output of its shape, and then `arguments`."""
    output = x.new_empty(x.shape)
    arguments = (x, output, *arguments)
    kernel = _kernel(name, x.dtype, *map(type, arguments))
    values = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    kernel(*values)
    return output


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate `x`, `[..., N, H, D]`, by `cos_sin`, `[N, D]` in float32."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    rows = x.flatten(0, -3)
    name = "rotate_pairs" if interleaved else "rotate_halves"
    sizes = (*rows.shape, *rows.stride()[:2], len(cos_sin))
    return _run(name, rows, cos_sin.contiguous(), *sizes).view(x.shape)


def has_flash(dtype: torch.dtype) -> bool:
    """Whether there is an attention kernel. It is built only where it beats torch's."""
    return dtype in _DTYPES and hasattr(library(), f"flash_{_DTYPES[dtype]}")


def can_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel takes these tensors, at least in float32."""
    fits = query.shape == key.shape == value.shape and query.shape[-1] % 4 == 0
    return fits and accepts(query, key, value) and has_flash(torch.float32)


def _with_dense_rows(x: Tensor) -> Tensor:
    """Make each row of `[N, H, D]` contiguous. Rows may lie apart, as in a fused QKV."""
    return x if x.stride()[1:] == (x.shape[-1], 1) else x.contiguous()


def flash(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Full attention within one image. Tensors and the result are `[N, H, D]`."""
    if scale is None:
        scale = query.shape[-1] ** -0.5
    query, key, value = (_with_dense_rows(x) for x in (query, key, value))
    row_strides = (query.stride(0), key.stride(0), value.stride(0))
    return _run("flash", query, key, value, *query.shape, *row_strides, float(scale))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm of `x`, `[..., D]`, with `weight`, `[D]`."""
    sizes = (x.shape[:-1].numel(), x.shape[-1])
    return _run("rms_norm", x.contiguous(), weight.contiguous(), *sizes, float(epsilon))


def tanh_gelu(x: Tensor) -> Tensor:
    return _run("tanh_gelu", x.contiguous(), x.numel())


def attend(query: Tensor, entries: Tensor, rows: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Attend to scattered keys without gathering them. `query` and the result are `[B * L, H, D]`.

    `entries` is `[..., 2 * D]`, each a key and its value. `rows`, int64 `[B, kv_heads, S]`,
    picks among them, and `visible` is a boolean `[B, 1, L, S]`.
    """
    batch, num_kv_heads, num_keys = rows.shape
    _, num_heads, head_size = query.shape
    num_queries = visible.shape[2]
    sizes = (batch, num_queries, num_heads, num_kv_heads, num_keys, head_size)
    query, entries, rows, visible = (x.contiguous() for x in (query, entries, rows, visible))
    return _run("attend", query, entries, rows, visible, *sizes, float(scale))
