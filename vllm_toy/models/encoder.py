"""vLLM's general encoder attention on our ops, so that trained towers exercise them."""

import functools
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy import ops
from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.patching import require


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Tensors are `[B, L, H, D]` or `[B, L, H * D]`. `cu_seqlens` splits every batch entry."""
    batch, length = query.shape[:2]
    if key.shape[1] != length:
        raise UnsupportedError("vllm_toy's encoder attention needs as many keys as queries")
    seq_lens = [length] if cu_seqlens is None else cu_seqlens.diff().tolist()
    q, k, v = (x.reshape(batch * length, -1, layer.head_size) for x in (query, key, value))
    return ops.packed_attention(q, k, v, seq_lens * batch, layer.scale).reshape(query.shape)


def replace_encoder_attention(model: nn.Module) -> int:
    """Return how many layers were replaced."""
    layers: list[Any] = [module for module in model.modules() if type(module) is MMEncoderAttention]
    for layer in layers:
        require(layer, "_forward_method")
        layer._forward_method = functools.partial(_attend, layer)
    return len(layers)
