"""vLLM's own layout: one tensor, `[blocks, kv_heads, block_size, K then V]`."""

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV, Cache
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.ops.transfer import to_device

_PAGED_IMPLS = {
    "HostAttention",
    "FlashAttentionImpl",
    "FlashInferImpl",
    "FlexAttentionImpl",
    "TritonAttentionImpl",
}


class PagedCache(Cache):
    @classmethod
    def fits(cls, layer: DecoderAttention) -> bool:
        return any(kind.__name__ in _PAGED_IMPLS for kind in type(layer.impl).__mro__)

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
