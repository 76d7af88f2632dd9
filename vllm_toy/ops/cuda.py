"""The CUDA back end. Its attention kernels all keep the softmax in float32."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_toy.ops import portable
from vllm_toy.ops.portable import to_device

DESCRIPTION = "one variable-length flash call for all images, RoPE in one Triton launch"
STATIC_SHAPES = False
MLP_ROWS: int | None = None
MAX_PATCHES: int | None = None

_HALF_DTYPES = (torch.bfloat16, torch.float16)


def rotate(query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    from vllm_toy.ops import triton_kernels

    fits = query.numel() and query.shape[:-2] == key.shape[:-2] and query.dtype != torch.float64
    if not fits or query.requires_grad or key.requires_grad:
        return portable.rotate_both(query, key, cos_sin, interleaved)
    with torch.cuda.device(query.device):  # Triton launches on the current device.
        return triton_kernels.rotate(query, key, cos_sin, interleaved)


@functools.lru_cache(maxsize=16)
def _offsets(seq_lens: tuple[int, ...], device: torch.device) -> Tensor:
    """`cu_seqlens`, sent once for all layers, and without waiting for the device."""
    offsets = torch.tensor([0, *itertools.accumulate(seq_lens)], dtype=torch.int32, device="cpu")
    return to_device(offsets, device)


@functools.cache
def _flash_kernel(
    device: torch.device, head_size: int, inside_vllm: bool
) -> Callable[..., Any] | None:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return None
    if head_size % 8 or head_size > 256:
        return None
    if not inside_vllm:
        from torch.nn.attention.varlen import varlen_attn

        return lambda q, k, v, offsets, longest, scale: varlen_attn(
            q, k, v, offsets, offsets, longest, longest, scale=scale
        )
    from vllm.v1.attention.backends import fa_utils

    version = fa_utils.get_flash_attn_version(head_size=head_size)
    return lambda q, k, v, offsets, longest, scale: fa_utils.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scale,
        fa_version=version,
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, seq_lens: list[int], scale: float | None
) -> Tensor:
    flash = _flash_kernel(query.device, query.shape[2], "vllm.model_executor" in sys.modules)
    if (
        flash is None
        or query.dtype not in _HALF_DTYPES
        or not query.shape == key.shape == value.shape
    ):
        return portable.per_image(portable.sdpa, query, key, value, seq_lens, scale)
    # The kernels take any row and head strides that keep 16-byte alignment.
    query, key, value = (
        x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
        for x in (query, key, value)
    )
    return flash(query, key, value, _offsets(tuple(seq_lens), query.device), max(seq_lens), scale)


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:2]))
