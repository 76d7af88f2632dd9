"""vLLM's general encoder attention on our ops, for the towers that have no replacement."""

from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.protocols import EncoderAttention
from vllm_toy.integration.towers.patches import reroute_encoder_attention


def _attend(
    layer: EncoderAttention,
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
    output = ops.packed_attention(q, k, v, seq_lens * batch, layer.scale)
    return output.reshape(query.shape)


def replace_encoder_attention(model: nn.Module) -> int:
    """Return how many layers were replaced."""
    return reroute_encoder_attention(model, _attend)
