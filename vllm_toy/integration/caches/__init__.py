"""What a layer's KV cache holds for given slots, with one file for each layout."""

from vllm_toy.integration.caches.base import KV, Cache
from vllm_toy.integration.caches.gaudi import GaudiCache
from vllm_toy.integration.caches.latent import LatentCache
from vllm_toy.integration.caches.paged import PagedCache
from vllm_toy.integration.protocols import DecoderAttention

__all__ = ["CACHES", "KV", "Cache", "layout_for"]

CACHES: list[type[Cache]] = [LatentCache, GaudiCache, PagedCache]


def layout_for(layer: DecoderAttention) -> type[Cache] | None:
    return next((layout for layout in CACHES if layout.fits(layer)), None)
