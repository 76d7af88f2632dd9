"""Replacements for single layers that any tower may hold: encoder attention, and GELU."""

from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.protocols import EncoderAttention
from vllm_toy.integration.towers.patches import recast, reroute_encoder_attention
from vllm_toy.ops import native


def _attend(
    layer: EncoderAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Attend on `[B, L, H, D]` or `[B, L, H * D]`. `cu_seqlens` splits every batch entry."""
    batch, length = query.shape[:2]
    if key.shape[1] != length:
        raise UnsupportedError("vllm_toy's encoder attention needs as many keys as queries")
    seq_lens = [length] if cu_seqlens is None else cu_seqlens.diff().tolist()
    q, k, v = (x.reshape(batch * length, -1, layer.head_size) for x in (query, key, value))
    output = ops.packed_attention(q, k, v, seq_lens * batch, layer.scale)
    return output.reshape(query.shape)


def replace_encoder_attention(model: nn.Module) -> int:
    """Put vLLM's general encoder attention on our ops, and return the number of such layers."""
    return reroute_encoder_attention(model, _attend)


class TanhGelu(nn.GELU):
    """GELU's tanh form in one pass. Torch's takes several times as long on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return native.tanh_gelu(x) if native.accepts(x) else super().forward(x)


def replace_gelus(tower: nn.Module) -> None:
    for module in tower.modules():
        if type(module) is nn.GELU and module.approximate == "tanh":
            recast(module, TanhGelu)
