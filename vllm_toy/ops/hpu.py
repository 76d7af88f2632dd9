"""The Gaudi back end. An HPU has no complex dtypes and no float64.

It compiles once per shape, so images are padded to a few lengths, the buckets.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.errors import UnsupportedError
from vllm_toy.ops import portable
from vllm_toy.settings import fp32_softmax_vision

DESCRIPTION = "FusedSDPA on images padded to buckets, fused real-valued RoPE"
STATIC_SHAPES = True
MLP_ROWS: int | None = None
MAX_PATCHES: int | None = 0

# FusedSDPA silently returns NaN once queries x keys x item size of a masked call reaches 2 GiB.
_MAX_PLANE_BYTES = 2**30

# This many neighbouring images go as one batch if they share a bucket up to `LARGEST_BATCHED`.
# A batch is as long as a larger bucket, so only its attention has shapes of its own.
BATCH = 4
LARGEST_BATCHED = 1024


def bucket_for(num_patches: int) -> int:
    """Round up to 128 patches at first, and from 2,048 on to eight steps per doubling."""
    next_power_of_two = 2 ** (num_patches - 1).bit_length()
    step = max(128, next_power_of_two // 16)
    num_steps = (num_patches + step - 1) // step
    return num_steps * step


def buckets_up_to(max_patches: int) -> list[int]:
    buckets = [bucket_for(1)]
    while buckets[-1] < max_patches:
        buckets.append(bucket_for(buckets[-1] + 1))
    return buckets


def _missing(error: ImportError) -> UnsupportedError:
    return UnsupportedError(f"the HPU back end needs Habana's PyTorch bridge: {error}")


def rotate(query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    try:
        from habana_frameworks.torch.hpex.kernels import (
            RotaryPosEmbeddingMode,
            apply_rotary_pos_emb,
        )
    except ImportError as error:
        raise _missing(error) from None
    if query.ndim != 3 or key.ndim != 3:  # The kernel is known to take [N, H, D] alone.
        return portable.rotate_both(query, key, cos_sin, interleaved)
    mode = RotaryPosEmbeddingMode.PAIRWISE if interleaved else RotaryPosEmbeddingMode.BLOCKWISE
    # Full-width [N, 1, D] tables. In float32 they make the kernel work in float32 too.
    cos, sin = cos_sin.float()[:, None].chunk(2, dim=-1)
    pair_axis = -1 if interleaved else -2
    cos = torch.stack([cos, cos], dim=pair_axis).flatten(-2)
    sin = torch.stack([sin, sin], dim=pair_axis).flatten(-2)
    return (
        apply_rotary_pos_emb(query, cos, sin, None, 0, mode).to(query.dtype),
        apply_rotary_pos_emb(key, cos, sin, None, 0, mode).to(key.dtype),
    )


def _fused_sdpa(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None = None
) -> Tensor:
    """Call FusedSDPA in a dtype and at sizes that it gets right. Tensors are `[B, H, L, D]`."""
    try:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA
    except ImportError as error:
        raise _missing(error) from None
    dtype = query.dtype
    softmax_mode = "None"
    needs_gradient = query.requires_grad or key.requires_grad or value.requires_grad
    if fp32_softmax_vision() and dtype == torch.bfloat16 and not needs_gradient:
        softmax_mode = "fp32"  # Accepted for nothing else.
    elif fp32_softmax_vision() or dtype == torch.float16:  # The vendor does not test float16.
        query, key, value = query.float(), key.float(), value.float()
    tile_rows = query.shape[2]
    if mask is not None and mask.shape[2] == 1:  # A mask with rows is one of small windows.
        bytes_per_row = key.shape[2] * query.element_size()
        tile_rows = max(1, _MAX_PLANE_BYTES // bytes_per_row)
    # Positional, and only the eight arguments that every known release takes:
    # query, key, value, mask, dropout, is_causal, scale, softmax mode.
    tiles = [
        FusedSDPA.apply(rows, key, value, mask, 0.0, False, scale, softmax_mode)
        for rows in query.split(tile_rows, dim=2)
    ]
    output = tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim=2)
    return output.to(dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, seq_lens: list[int], scale: float | None
) -> Tensor:
    return portable.per_image(_fused_sdpa, query, key, value, seq_lens, scale)


def attend_padded(query: Tensor, key: Tensor, value: Tensor, is_real: Tensor) -> Tensor:
    """Attend within padded images, `[B * L, H, D]`. `is_real`, `[L]` or `[B, L]`, marks patches.

    Padding queries see the real keys like any other, so that no row is fully masked.
    """
    length = is_real.shape[-1]
    query, key, value = (portable.as_batch(x, length) for x in (query, key, value))
    output = _fused_sdpa(query, key, value, scale=None, mask=is_real.view(-1, 1, 1, length))
    return portable.as_rows(output)


def _with_neighbours(x: Tensor, block: int, filler: int = 0) -> Tensor:
    """`[N, ...]` as `[B, 3 * block, ...]`: each block between the one before and the one after."""
    other_axes = (0, 0) * (x.ndim - 1)
    ends = (block, block + -len(x) % block)
    blocks = F.pad(x, other_axes + ends, value=filler).unflatten(0, (-1, block))
    return torch.cat([blocks[:-2], blocks[1:-1], blocks[2:]], dim=1)


def window_mask(windows: Tensor, longest: int) -> Tensor:
    """Build the mask for `attend_in_windows`.

    `windows`, `[N]`, numbers each row's window, or is -1 in padding.

    A window is a run of at most `longest` rows. Cut into blocks of that length, every row finds
    its window in its own block or the two beside it. So the mask is `[B, 1, longest, 3 * longest]`,
    and its shape follows from N alone, however an image's edges cut its windows short.
    """
    of_keys = _with_neighbours(windows, longest, filler=-1)
    of_queries = of_keys[:, longest : 2 * longest]
    return (of_queries[:, :, None] == of_keys[:, None, :])[:, None]


def attend_in_windows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Attend within all windows as one batch. Tensors and the result are `[N, H, D]`."""
    num_rows = len(query)
    block = mask.shape[2]
    if num_rows % block:
        query = F.pad(query, (0, 0, 0, 0, 0, -num_rows % block))
    key, value = (_with_neighbours(x, block).transpose(1, 2) for x in (key, value))
    output = _fused_sdpa(portable.as_batch(query, block), key, value, scale=None, mask=mask)
    return portable.as_rows(output)[:num_rows]


def end_graph() -> None:
    """In lazy mode, cut the graph here, so that it is compiled once for all layers."""
    try:
        from habana_frameworks.torch.core import mark_step
    except ImportError as error:
        raise _missing(error) from None
    mark_step()
