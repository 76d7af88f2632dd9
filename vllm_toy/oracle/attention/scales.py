"""Quantised keys and values, which stand for their value times a scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.spec import AttentionSpec


class KvScales(NamedTuple):
    """Each is `[B, Hkv]` in float64."""

    key: Tensor
    value: Tensor

    def of_entry(self, batch: int) -> "KvScales":
        return KvScales(self.key[batch : batch + 1], self.value[batch : batch + 1])


def kv_scales(
    spec: AttentionSpec, batch: int, num_kv_heads: int, device: torch.device
) -> KvScales | None:
    """None unless the spec has a scale. The other one is then 1."""
    if spec.k_scale is None and spec.v_scale is None:
        return None
    return KvScales(
        key=_by_head("k_scale", spec.k_scale, batch, num_kv_heads).to(device),
        value=_by_head("v_scale", spec.v_scale, batch, num_kv_heads).to(device),
    )


def dequantise(x: Tensor, scale: Tensor) -> Tensor:
    """`x`, `[B or 1, Hkv, S, D]`, times `scale`, `[B, Hkv]`, in float32 or finer."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return x.to(dtype) * scale.to(dtype)[..., None, None]


def _by_head(name: str, scale: Tensor | None, batch: int, num_kv_heads: int) -> Tensor:
    if scale is None:
        return torch.ones(batch, num_kv_heads, dtype=torch.float64)
    scale = scale.double()
    if not (scale.isfinite() & (scale > 0)).all():
        raise InputError(f"{name} must be positive and finite")
    if scale.shape == (batch, num_kv_heads):
        return scale
    if scale.shape == (batch, 1):
        return scale.expand(batch, num_kv_heads)
    if scale.numel() in (1, num_kv_heads) and scale.squeeze().ndim <= 1:
        return scale.flatten().expand(batch, num_kv_heads)
    raise InputError(
        f"{name} is {list(scale.shape)}; it must be one number, one for each of {num_kv_heads} "
        f"KV heads, or [B, KV heads] = {[batch, num_kv_heads]}"
    )
