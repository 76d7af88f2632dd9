"""Reads a layer's KV cache, in the layouts that we know."""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.copies import to_host
from vllm_toy.ops.transfer import to_device


class KV(NamedTuple):
    """Each `[tokens, kv_heads, D]`."""

    key: Tensor
    value: Tensor


def dequantise(x: Tensor, scales: Tensor, num_heads: int, heads: slice) -> Tensor:
    """Float32 values of float8 `x`, `[tokens, heads, D]`.

    `scales` has one entry, or one for each equal run of the layer's `num_heads` heads.
    """
    by_head = scales.reshape(-1, 1, 1).expand(-1, num_heads // scales.numel(), 1).flatten(0, 1)
    return x.float() * by_head[heads]


class Cache(abc.ABC):
    def __init__(self, layer: Any, dtype: torch.dtype, float8: str | None) -> None:
        self._layer = layer
        self._dtype = dtype
        self._float8 = float8

    @abc.abstractmethod
    def _entries(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        """As stored. A corrupt slot must not make the read fault on the device."""

    @abc.abstractmethod
    def stored_dtype(self, storage: Any) -> torch.dtype: ...

    def read(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        """What `slots`, `[tokens]`, hold for these KV heads: on the host, in the model's dtype."""
        key, value = self._entries(storage, slots, heads)
        if self._float8 is not None:
            layer = self._layer
            float8 = getattr(torch, self._float8)
            key = dequantise(key.view(float8), layer._k_scale, layer.num_kv_heads, heads)
            value = dequantise(value.view(float8), layer._v_scale, layer.num_kv_heads, heads)
        return KV(to_host(key.to(self._dtype)), to_host(value.to(self._dtype)))


class PagedCache(Cache):
    """One tensor, `[blocks, kv_heads, block_size, K then V]`."""

    def stored_dtype(self, storage: Tensor) -> torch.dtype:
        return storage.dtype

    def _entries(self, storage: Tensor, slots: Tensor, heads: slice) -> KV:
        num_blocks, _, block_size, _ = storage.shape
        slots = to_device(slots, storage.device)
        blocks = (slots // block_size).clamp(0, num_blocks - 1)
        entries = storage[blocks, heads, slots % block_size]
        head_size = self._layer.head_size
        return KV(entries[..., :head_size], entries[..., head_size:])


class GaudiCache(Cache):
    """A tuple that begins with K and V, each `[slots, kv_heads, D]`."""

    def stored_dtype(self, storage: tuple[Tensor, ...]) -> torch.dtype:
        return storage[0].dtype

    def _entries(self, storage: tuple[Tensor, ...], slots: Tensor, heads: slice) -> KV:
        keys, values = storage[:2]
        slots = to_device(slots.clamp(0, len(keys) - 1), keys.device)
        return KV(keys.index_select(0, slots)[:, heads], values.index_select(0, slots)[:, heads])
