"""What shadow mode asks of a KV cache."""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention


class KV(NamedTuple):
    """Each `[tokens, kv_heads, D]`."""

    key: Tensor
    value: Tensor


def scales_by_head(scales: Tensor, num_heads: int) -> Tensor:
    """`[num_heads, 1]`, from one scale, or one for each equal run of the layer's heads."""
    heads_per_scale = num_heads // scales.numel()
    return scales.reshape(-1, 1, 1).expand(-1, heads_per_scale, 1).flatten(0, 1)


def dequantise(x: Tensor, scales: Tensor, num_heads: int, heads: slice) -> Tensor:
    """Float32 values of float8 `x`, `[tokens, heads, D]`."""
    return x.float() * scales_by_head(scales, num_heads)[heads]


class Cache(abc.ABC):
    """Reads one layer's cache. `storage` is whatever its kernel is given as the cache."""

    def __init__(self, layer: DecoderAttention, dtype: torch.dtype, float8: str | None) -> None:
        self._layer = layer
        self._dtype = dtype
        self._float8 = float8

    @classmethod
    @abc.abstractmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        """Whether the layer's back end keeps its cache in this layout."""

    @abc.abstractmethod
    def _entries(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        """As stored. A corrupt slot must not make the read fault on the device."""

    @abc.abstractmethod
    def stored_dtype(self, storage: Any) -> torch.dtype: ...

    def block_size(self, storage: Any) -> int | None:
        """The kernel's, which may divide the scheduler's. None if the layout has no blocks."""
        return None

    def read(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        """What `slots`, `[tokens]`, hold for these KV heads: on the host, in the model's dtype."""
        key, value = self._entries(storage, slots, heads)
        if self._float8 is not None:
            layer = self._layer
            float8 = getattr(torch, self._float8)
            key = dequantise(key.view(float8), layer._k_scale, layer.num_kv_heads, heads)
            value = dequantise(value.view(float8), layer._v_scale, layer.num_kv_heads, heads)
        return KV(to_host(key.to(self._dtype)), to_host(value.to(self._dtype)))
