"""The copies of a `Gather` in one Triton launch, which reads only the index if none is due."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from vllm_toy.ops.gather import Transfer

_BLOCK = tl.constexpr(1024)
_MAX_TRANSFERS = 3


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
    """Up to three transfers. Those that are missing get a width of 0."""
    missing = _MAX_TRANSFERS - len(transfers)
    widths = [buffer.shape[1] for _, buffer in transfers] + [0] * missing
    padded = list(transfers) + [transfers[0]] * missing
    sources = [x if x.stride(1) == 1 else x.contiguous() for x, _ in padded]
    strides = [source.stride(0) for source in sources]
    buffers = [buffer for _, buffer in padded]
    num_tokens = min(len(source) for source in sources)
    # The index is sorted, so a call's tokens stand in its first rows.
    grid = (min(num_tokens, len(index)),)
    gather_kernel[grid](index, num_tokens, *sources, *strides, *buffers, *widths)
