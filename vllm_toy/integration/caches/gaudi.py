"""vllm-gaudi's layout: a tuple that begins with K and V, each `[slots, kv_heads, D]`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_toy.integration.caches.base import KV, Cache
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.ops.transfer import to_device


class GaudiCache(Cache):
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
