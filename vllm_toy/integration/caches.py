"""Reads what a layer's KV cache holds in given slots, and the scales of a float8 cache.

Each layout is a subclass of `Cache`, and has a line in `CACHES`.
"""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention, LatentLayer
from vllm_toy.ops.portable import to_device

# Given a query of 16 bits, these quantise nothing but K and V. FlashInfer may quantise it itself.
_KEEP_THE_QUERY = {"HostAttention", "FlashAttentionImpl", "TritonAttentionImpl"}
_PAGED_IMPLS = {
    "HostAttention",
    "FlashAttentionImpl",
    "FlashInferImpl",
    "FlexAttentionImpl",
    "TritonAttentionImpl",
}
# MLA back ends with the plain layout: `[blocks, block_size, D]`, or Gaudi's `([slots, D], ...)`.
_LATENT_IMPLS = {
    "LatentAttention",
    "TritonMLAImpl",
    "FlashAttnMLAImpl",
    "FlashMLAImpl",
    "FlashInferMLAImpl",
    "CutlassMLAImpl",
    "HPUMLAImpl",
}


class KV(NamedTuple):
    """Keys and values, each `[tokens, kv_heads, D]`."""

    key: Tensor
    value: Tensor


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
        """The slots' entries as stored. A corrupt slot must not fault on the device."""

    @abc.abstractmethod
    def stored_dtype(self, storage: Any) -> torch.dtype: ...

    def block_size(self, storage: Any) -> int | None:
        """The kernel's block size, which may divide the scheduler's. None without blocks."""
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


class PagedCache(Cache):
    """vLLM's own layout: one tensor, `[blocks, kv_heads, block_size, K then V]`."""

    @classmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        return _has_impl(layer, _PAGED_IMPLS)

    def stored_dtype(self, storage: Tensor) -> torch.dtype:
        return storage.dtype

    def block_size(self, storage: Tensor) -> int:
        return storage.shape[2]

    def _entries(self, storage: Tensor, slots: Tensor, heads: slice) -> KV:
        num_blocks, _, block_size, _ = storage.shape
        slots = to_device(slots, storage.device)
        blocks = (slots // block_size).clamp(0, num_blocks - 1)
        entries = storage[blocks, heads, slots % block_size]
        head_size = self._layer.head_size
        return KV(entries[..., :head_size], entries[..., head_size:])


class GaudiCache(Cache):
    """vllm-gaudi's layout: a tuple that begins with K and V, each `[slots, kv_heads, D]`."""

    @classmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        ancestry = type(layer.impl).__mro__
        is_gaudi = any(kind.__module__.startswith("vllm_gaudi.") for kind in ancestry)
        return is_gaudi and layer.kv_cache_dtype != "fp8_inc"

    def stored_dtype(self, storage: tuple[Tensor, ...]) -> torch.dtype:
        return storage[0].dtype

    def read(self, storage: tuple[Tensor, ...], slots: Tensor, heads: slice) -> KV:
        # A card compiles a recipe for every shape, so the device meets only powers of two.
        count = len(slots)
        padding = (1 << (count - 1).bit_length()) - count
        key, value = super().read(storage, pad(slots, (0, padding)), heads)
        return KV(key[:count], value[:count])

    def _entries(self, storage: tuple[Tensor, ...], slots: Tensor, heads: slice) -> KV:
        keys, values = storage[:2]
        slots = to_device(slots.clamp(0, len(keys) - 1), keys.device)
        return KV(keys.index_select(0, slots)[:, heads], values.index_select(0, slots)[:, heads])


def _tensor_of(storage: Tensor | tuple[Tensor, ...]) -> Tensor:
    return storage if isinstance(storage, Tensor) else storage[0]


class LatentCache(Cache):
    """MLA's layout: for each token one latent and its rotary key, end to end, for all heads.

    The latent stands for K, and the rotary key for V. Each has one head.
    """

    _layer: LatentLayer

    @classmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        is_known = _has_impl(layer, _LATENT_IMPLS)
        return is_known and layer.kv_cache_dtype != "fp8_inc"

    def stored_dtype(self, storage: Any) -> torch.dtype:
        return _tensor_of(storage).dtype

    def block_size(self, storage: Any) -> int | None:
        return storage.shape[1] if isinstance(storage, Tensor) else None

    def read(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        return super().read(storage, slots, slice(0, 1))

    def _entries(self, storage: Any, slots: Tensor, heads: slice) -> KV:
        cache = _tensor_of(storage)
        slots = to_device(slots, cache.device)
        block_size = self.block_size(storage)
        if block_size is None:
            entries = cache.index_select(0, slots.clamp(0, len(cache) - 1))
        else:
            entries = cache[(slots // block_size).clamp(0, len(cache) - 1), slots % block_size]
        entries = entries.view(len(slots), 1, cache.shape[-1])
        return KV(entries[..., : self._layer.rank], entries[..., self._layer.rank :])


CACHES: list[type[Cache]] = [LatentCache, GaudiCache, PagedCache]


def layout_for(layer: DecoderAttention) -> type[Cache] | None:
    """The first of `CACHES` that fits the layer, if any."""
    return next((layout for layout in CACHES if layout.fits(layer)), None)


class Float8Scales(NamedTuple):
    """The scales of a layer with a float8 cache, each `[heads, 1]`, on the host."""

    key: Tensor
    value: Tensor
    query: Tensor | None  # If it arrives in float8. The kernel then rounds its weights to that too.


def has_known_quantisation(layer: DecoderAttention) -> bool:
    """Whether the kernel's operands follow from its arguments and the layer's scales."""
    from vllm.platforms import current_platform

    keeps_query = _has_impl(layer, _KEEP_THE_QUERY)
    gets_float8_query = getattr(layer, "query_quant", None) is not None
    return (keeps_query or gets_float8_query) and not current_platform.is_fp8_fnuz()


def scales_of(layer: DecoderAttention, query_heads: slice | None, kv_heads: slice) -> Float8Scales:
    """The scales that vLLM loaded for these heads. `query_heads` is None for a 16-bit query."""

    def of(scales: Tensor, num_heads: int, heads: slice) -> Tensor:
        return to_host(_scales_by_head(scales, num_heads)[heads].float())

    return Float8Scales(
        key=of(layer._k_scale, layer.num_kv_heads, kv_heads),
        value=of(layer._v_scale, layer.num_kv_heads, kv_heads),
        query=None if query_heads is None else of(layer._q_scale, layer.num_heads, query_heads),
    )


def _scales_by_head(scales: Tensor, num_heads: int) -> Tensor:
    """Spread one scale, or one for each equal run of heads, into `[num_heads, 1]`."""
    heads_per_scale = num_heads // scales.numel()
    return scales.reshape(-1, 1, 1).expand(-1, heads_per_scale, 1).flatten(0, 1)


def dequantise(x: Tensor, scales: Tensor, num_heads: int, heads: slice) -> Tensor:
    """Float32 values of float8 `x`, `[tokens, heads, D]`."""
    return x.float() * _scales_by_head(scales, num_heads)[heads]


def _has_impl(layer: DecoderAttention, names: set[str]) -> bool:
    """Whether the layer's back end is one of these classes, or derives from one."""
    return any(kind.__name__ in names for kind in type(layer.impl).__mro__)
