"""MLA's cache: for each token one latent and its rotary key, end to end, shared by all heads."""

from typing import Any

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV, Cache
from vllm_toy.integration.protocols import DecoderAttention, LatentLayer
from vllm_toy.ops.transfer import to_device

# Those that keep the plain layout: `[blocks, block_size, D]`, or vllm-gaudi's `([slots, D], ...)`.
_LATENT_IMPLS = {
    "LatentAttention",
    "TritonMLAImpl",
    "FlashAttnMLAImpl",
    "FlashMLAImpl",
    "FlashInferMLAImpl",
    "CutlassMLAImpl",
    "HPUMLAImpl",
}


def _tensor_of(storage: Tensor | tuple[Tensor, ...]) -> Tensor:
    return storage if isinstance(storage, Tensor) else storage[0]


class LatentCache(Cache):
    """The latent stands for K, and the rotary key for V. Each has one head."""

    _layer: LatentLayer

    @classmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        is_known = any(kind.__name__ in _LATENT_IMPLS for kind in type(layer.impl).__mro__)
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
