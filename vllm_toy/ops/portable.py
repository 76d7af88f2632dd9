"""Building blocks in plain real-valued torch, which run on every device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]


def _rotate(x: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Rotate `x`, `[..., N, H, D]`, in the table's precision, and round once."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    pair_axis = -1 if interleaved else -2
    pair_shape = (-1, 2) if interleaved else (2, -1)
    first, second = x.unflatten(-1, pair_shape).unbind(pair_axis)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(turned, dim=pair_axis).flatten(-2).to(x.dtype)


def rotate_both(
    query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return _rotate(query, cos_sin, interleaved), _rotate(key, cos_sin, interleaved)


def sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Torch's fused attention on `[1, H, L, D]`."""
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped)


def per_image(
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    """Call `kernel` once per image, without a mask, on `[1, H, L, D]` views of `[N, H, D]`."""

    def by_image(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return x.transpose(0, 1)[None].split(seq_lens, dim=2)

    outputs = []
    for q, k, v in zip(by_image(query), by_image(key), by_image(value), strict=True):
        output = kernel(q, k, v, scale)
        outputs.append(output[0].transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
