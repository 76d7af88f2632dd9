"""Pixtral-12B's sizes, and the usual ways of computing its RoPE and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy import ops

HEADS, HEAD_SIZE = 16, 64
EIGHT_IMAGES = [(32, 32), (24, 32), (20, 32), (32, 32), (16, 32), (28, 32), (32, 32), (16, 16)]


def lengths(grids: list[tuple[int, int]]) -> list[int]:
    return [rows * columns for rows, columns in grids]


def inputs(
    grids: list[tuple[int, int]], dtype: torch.dtype, device: str = "cpu"
) -> tuple[Tensor, ...]:
    """Q, K and V as `[N, H, D]` views of one projection, and the RoPE table."""
    table = torch.cat(
        [ops.precompute_freqs_real_2d(HEAD_SIZE, *grid, 1e4).flatten(0, 1) for grid in grids]
    )
    qkv = 1.7 * torch.randn(len(table), 3, HEADS, HEAD_SIZE, generator=torch.manual_seed(0))
    return *qkv.to(device, dtype).unbind(1), table.to(device)


def complex_rope(x: Tensor, turns: Tensor) -> Tensor:
    """Adjacent pairs, as complex float32 numbers. `turns` is `[N, 1, D / 2]`."""
    return (
        torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns)
        .flatten(-2)
        .to(x.dtype)
    )


def unfused_rope(x: Tensor, table: Tensor, interleaved: bool = True) -> Tensor:
    """One elementwise op at a time, in float32."""
    cos, sin = table[:, None].chunk(2, dim=-1)
    wide = x.float()
    a, b = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.chunk(2, dim=-1)
    return (
        torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if interleaved else -2)
        .flatten(-2)
        .to(x.dtype)
    )


def block_mask(seq_lens: list[int], like: Tensor) -> Tensor:
    image = torch.repeat_interleave(torch.tensor(seq_lens)).to(like.device)
    mask = like.new_zeros(1, 1, len(image), len(image))
    return mask.masked_fill_(image[:, None] != image, torch.finfo(like.dtype).min)


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """On `[N, H, D]`."""
    return F.scaled_dot_product_attention(
        *(x.transpose(0, 1)[None] for x in (query, key, value)), mask
    )[0].transpose(0, 1)


def assert_agree(ours: Tensor, theirs: Tensor, roundoffs: float = 8) -> None:
    """A ratio means nothing unless both sides compute the same thing."""
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error < max(1e-4, roundoffs * torch.finfo(ours.dtype).eps / 2):
        raise SystemExit(f"The outputs disagree, by {error:.2g} of their norm.")
