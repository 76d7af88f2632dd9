"""The CPU back end."""

import functools

import torch

from vllm_toy.ops import native, portable

DESCRIPTION = "attention image by image, single-pass RoPE"
STATIC_SHAPES = False
MLP_ROWS: int | None = 512  # The MLP's wide activations then stay in the cache.
MAX_PATCHES: int | None = 2048  # So do the others, and memory does not grow with the images.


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
    # Keys and values are read once per block of queries, so packing them by head pays.
    key, value = (x.contiguous().to(dtype) for x in (key, value))
    return portable.sdpa(query.to(dtype), key, value, scale).to(query.dtype)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    if not native.can_flash(query, key, value):
        return portable.per_image(_sdpa, query, key, value, seq_lens, scale)
    images = zip(query.split(seq_lens), key.split(seq_lens), value.split(seq_lens), strict=True)
    outputs = [native.flash(*image, scale) for image in images]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
