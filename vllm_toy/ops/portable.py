"""Building blocks in plain real-valued torch, which run on every device."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """Torch's fused attention on `[B, H, L, D]`."""
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped)


def as_batch(x: torch.Tensor, length: int) -> torch.Tensor:
    """`[B * L, H, D]` as `[B, H, L, D]`."""
    return x.unflatten(0, (-1, length)).transpose(1, 2)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`[B, H, L, D]` as `[B * L, H, D]`."""
    return x.transpose(1, 2).flatten(0, 1)


def per_image(
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: list[int],
    scale: float | None,
) -> torch.Tensor:
    """Call `kernel`, without a mask, on `[B, H, L, D]` views of `[N, H, D]`.

    Neighbours of equal length, such as windows or tiles, make one batch.
    """
    outputs = []
    start = 0
    for length, run in itertools.groupby(seq_lens):
        end = start + length * len(list(run))
        q, k, v = (as_batch(x[start:end], length) for x in (query, key, value))
        outputs.append(as_rows(kernel(q, k, v, scale)))
        start = end
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to `device` without waiting, which CUDA ensures only from pinned memory."""
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device, non_blocking=device.type == "hpu")
