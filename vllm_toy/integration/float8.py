"""How a layer with a float8 cache scales what it quantises, where that can be known."""

from typing import NamedTuple

from torch import Tensor
from vllm.platforms import current_platform

from vllm_toy.integration.caches.base import scales_by_head
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention

# Given a query of 16 bits, these quantise nothing but K and V. FlashInfer may quantise it itself.
_KEEP_THE_QUERY = {"HostAttention", "FlashAttentionImpl", "TritonAttentionImpl"}


class Float8Scales(NamedTuple):
    """Each `[heads, 1]`, on the host."""

    key: Tensor
    value: Tensor
    query: Tensor | None  # If it arrives in float8. The kernel then rounds its weights to that too.


def has_known_quantisation(layer: DecoderAttention) -> bool:
    """Whether the kernel's operands follow from its arguments and the layer's scales."""
    keeps_query = any(kind.__name__ in _KEEP_THE_QUERY for kind in type(layer.impl).__mro__)
    gets_float8_query = getattr(layer, "query_quant", None) is not None
    return (keeps_query or gets_float8_query) and not current_platform.is_fp8_fnuz()


def scales_of(layer: DecoderAttention, query_heads: slice | None, kv_heads: slice) -> Float8Scales:
    """As vLLM loaded them from the checkpoint. `query_heads` is None for a query of 16 bits."""

    def of(scales: Tensor, num_heads: int, heads: slice) -> Tensor:
        return to_host(scales_by_head(scales, num_heads)[heads].float())

    return Float8Scales(
        key=of(layer._k_scale, layer.num_kv_heads, kv_heads),
        value=of(layer._v_scale, layer.num_kv_heads, kv_heads),
        query=None if query_heads is None else of(layer._q_scale, layer.num_heads, query_heads),
    )
