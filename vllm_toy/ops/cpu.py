"""The CPU back end: our C++ kernels where they apply, and otherwise torch's."""

import functools
import math

import torch

from vllm_toy.ops import native, portable

DESCRIPTION = "attention image by image, single-pass RoPE"
STATIC_SHAPES = False
MLP_ROWS: int | None = 512  # The MLP's wide activations then stay in the cache.
MAX_PATCHES: int | None = 2048  # So do the others, and memory does not grow with the images.

_PACKED_FROM = 512
_TILE = 64  # Queries, and keys, in our attention kernel.
_TILE_OVERHEAD = 24  # Packing an image costs about as much as so many more patches.
_AVX2_LEAD = 1.15


@functools.cache
def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a 16-bit dtype that this CPU would have to emulate."""
    is_supported = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    is_emulated = dtype in is_supported and not is_supported[dtype]()
    return torch.float32 if is_emulated else dtype


def _rotate_pairs(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    # A complex view makes the rotation one vectorised pass. It needs aligned pairs.
    wide = x.to(turn.real.dtype)
    offsets = (wide.storage_offset(), *wide.stride()[:-1])
    if wide.stride(-1) != 1 or any(offset % 2 for offset in offsets):
        wide = wide.clone(memory_format=torch.contiguous_format)
    pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)))
    # The caller's tensor stays as it is, but our own copy can be turned in place.
    turned = pairs * turn if wide is x else pairs.mul_(turn)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def _rotate_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    halves = x.to(cos.dtype).unflatten(-1, (2, -1))
    turned = halves * cos[:, :, None]
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin)
    return turned.flatten(-2).to(x.dtype)


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    cos_sin = cos_sin.to(wide)
    if native.accepts(query, key) and native.accepts(cos_sin):
        return native.rotate(query, cos_sin, interleaved), native.rotate(key, cos_sin, interleaved)
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    if interleaved:
        turn = torch.complex(cos, sin)
        return _rotate_pairs(query, turn), _rotate_pairs(key, turn)
    return _rotate_halves(query, cos, sin), _rotate_halves(key, cos, sin)


def _sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    dtype = compute_dtype(query.dtype)
    # Keys and values are read once per block of queries, so with many, packing them by head pays.
    if query.shape[2] >= _PACKED_FROM:
        key = key.contiguous()
        value = value.contiguous()
    return portable.sdpa(query.to(dtype), key.to(dtype), value.to(dtype), scale).to(query.dtype)


def _flash_pays(seq_lens: list[int]) -> bool:
    """Whether our kernel beats torch's. With only AVX2, padding short images costs it its lead."""
    if native.has_flash(torch.bfloat16):
        return True
    padded = (_TILE * math.ceil(length / _TILE) + _TILE_OVERHEAD for length in seq_lens)
    return sum(x**2 for x in padded) < _AVX2_LEAD * sum(x**2 for x in seq_lens)


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    dtype = query.dtype if native.has_flash(query.dtype) else torch.float32
    return native.flash(query.to(dtype), key.to(dtype), value.to(dtype), scale).to(query.dtype)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    if not native.can_flash(query, key, value) or not _flash_pays(seq_lens):
        return portable.per_image(_sdpa, query, key, value, seq_lens, scale)
    images = zip(query.split(seq_lens), key.split(seq_lens), value.split(seq_lens), strict=True)
    outputs = [_flash(*image, scale) for image in images]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
