"""The Triton kernels: RoPE for Q and K, and the copies of a `Gather`, each in one launch.

Only CUDA's code paths import this module, so that nothing else needs Triton.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_toy.ops.gather import Transfer

_BLOCK = tl.constexpr(1024)
_MAX_TRANSFERS = 3


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    source += head * head_stride
    target += head * (2 * HALF)
    dtype = target.dtype.element_ty
    if INTERLEAVED:
        # Whole heads are loaded and split in registers, which keeps memory access contiguous.
        channel = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        inside = (head < HEADS) & (channel < 2 * HALF)
        x = tl.load(source + channel, inside, 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_HALF, 2)))
        turned = tl.join(a * cos - b * sin, b * cos + a * sin)
        tl.store(
            target + channel, tl.reshape(turned, (BLOCK_HEADS, 2 * BLOCK_HALF)).to(dtype), inside
        )
    else:
        channel = tl.arange(0, BLOCK_HALF)[None, :]
        inside = (head < HEADS) & (channel < HALF)
        a = tl.load(source + channel, inside, 0.0).to(tl.float32)
        b = tl.load(source + HALF + channel, inside, 0.0).to(tl.float32)
        tl.store(target + channel, (a * cos - b * sin).to(dtype), inside)
        tl.store(target + HALF + channel, (b * cos + a * sin).to(dtype), inside)


@triton.jit(do_not_specialize=["num_patches"])
def rotate_kernel(
    query: tl.tensor,
    key: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    cos_sin: tl.tensor,
    num_patches: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """One program turns every head of one patch, so the table is read once."""
    row = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    table = cos_sin + (row % num_patches) * (2 * HALF) + pair
    cos, sin = tl.load(table, pair < HALF, 0.0), tl.load(table + HALF, pair < HALF, 0.0)
    query += row * query_row_stride
    query_out += row * (QUERY_HEADS * 2 * HALF)
    _rotate_heads(
        query,
        query_out,
        query_head_stride,
        cos,
        sin,
        QUERY_HEADS,
        HALF,
        BLOCK_HEADS,
        BLOCK_HALF,
        INTERLEAVED,
    )
    key += row * key_row_stride
    key_out += row * (KEY_HEADS * 2 * HALF)
    _rotate_heads(
        key,
        key_out,
        key_head_stride,
        cos,
        sin,
        KEY_HEADS,
        HALF,
        BLOCK_HEADS,
        BLOCK_HALF,
        INTERLEAVED,
    )


def rotate_constants(
    query_heads: int, key_heads: int, head_size: int, interleaved: bool
) -> dict[str, int]:
    return {
        "QUERY_HEADS": query_heads,
        "KEY_HEADS": key_heads,
        "HALF": head_size // 2,
        "BLOCK_HEADS": triton.next_power_of_2(max(query_heads, key_heads)),
        "BLOCK_HALF": triton.next_power_of_2(head_size // 2),
        "INTERLEAVED": interleaved,
    }


def rotate(query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key`, `[..., N, H, D]` with the same leading axes and any strides."""
    q, k = ((x if x.stride(-1) == 1 else x.contiguous()).flatten(0, -3) for x in (query, key))
    q_out, k_out = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (query, key))
    rotate_kernel[(len(q),)](
        q,
        k,
        q_out,
        k_out,
        cos_sin.float().contiguous(),
        len(cos_sin),
        *q.stride()[:2],
        *k.stride()[:2],
        **rotate_constants(q.shape[1], k.shape[1], q.shape[2], interleaved),
    )
    return q_out, k_out


@triton.jit
def _copy_row(source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr) -> None:
    for start in tl.static_range(0, WIDTH, _BLOCK):
        channel = start + tl.arange(0, _BLOCK)
        x = tl.load(source + channel, channel < WIDTH)
        tl.store(target + channel, x.to(tl.float32).to(target.dtype.element_ty), channel < WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def gather_kernel(
    index: tl.tensor,
    num_tokens: tl.tensor,
    source_a: tl.tensor,
    source_b: tl.tensor,
    source_c: tl.tensor,
    stride_a: tl.tensor,
    stride_b: tl.tensor,
    stride_c: tl.tensor,
    buffer_a: tl.tensor,
    buffer_b: tl.tensor,
    buffer_c: tl.tensor,
    WIDTH_A: tl.constexpr,
    WIDTH_B: tl.constexpr,
    WIDTH_C: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(index + row).to(tl.int64)
    if (token >= 0) & (token < num_tokens):
        _copy_row(source_a + token * stride_a, buffer_a + row * WIDTH_A, WIDTH_A)
        _copy_row(source_b + token * stride_b, buffer_b + row * WIDTH_B, WIDTH_B)
        _copy_row(source_c + token * stride_c, buffer_c + row * WIDTH_C, WIDTH_C)


def copy_with_triton(index: Tensor, transfers: Sequence[Transfer]) -> None:
    """Make up to three transfers in one launch, which reads only the index if no row is due."""
    missing = _MAX_TRANSFERS - len(transfers)
    # A missing transfer gets a width of 0.
    widths = [buffer.shape[1] for _, buffer in transfers] + [0] * missing
    padded = list(transfers) + [transfers[0]] * missing
    sources = [x if x.stride(1) == 1 else x.contiguous() for x, _ in padded]
    strides = [source.stride(0) for source in sources]
    buffers = [buffer for _, buffer in padded]
    num_tokens = min(len(source) for source in sources)
    # The index is sorted, so a call's tokens stand in its first rows.
    grid = (min(num_tokens, len(index)),)
    gather_kernel[grid](index, num_tokens, *sources, *strides, *buffers, *widths)
