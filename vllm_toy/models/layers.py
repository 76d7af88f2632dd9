"""Pixtral's block and attention, on our ops.

vLLM builds the modules and loads their weights. These classes then take their place, so they
have no constructors, and the annotations list the children that they inherit.
"""

import torch
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.ops import hpu
from vllm_toy.ops.interface import backend_for

# The lengths of packed images, or for one padded image a boolean [N] that marks real patches.
Images = list[int] | Tensor


class Kernel(nn.Module):
    """A module of its own, like vLLM's `MMEncoderAttention`, so that it can be tapped."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, images: Images) -> Tensor:
        """Tensors and the result are `[N, H, D]`."""
        if isinstance(images, Tensor):
            return hpu.attend_padded(query, key, value, images)
        return ops.packed_attention(query, key, value, images)


class Attention(nn.Module):
    # vLLM's linear layers return their bias too.
    qkv_proj: nn.Module
    o_proj: nn.Module
    n_heads: int  # On this rank.
    head_dim: int
    attn: Kernel
    interleaved: bool

    def forward(self, x: Tensor, cos_sin: Tensor, images: Images) -> Tensor:
        """`x` is `[1, N, hidden]` and `cos_sin` `[N, D]`."""
        qkv, _ = self.qkv_proj(x)
        query, key, value = qkv.view(-1, 3, self.n_heads, self.head_dim).unbind(1)
        query, key = ops.apply_rotary_emb_vit(query, key, cos_sin, self.interleaved)
        attended = self.attn(query, key, value, images)
        output, _ = self.o_proj(attended.flatten(1)[None])
        return output


class Block(nn.Module):
    attention: Attention
    attention_norm: nn.Module
    feed_forward: nn.Module
    ffn_norm: nn.Module

    def forward(self, x: Tensor, cos_sin: Tensor, images: Images) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos_sin, images)
        rows = backend_for(x.device).MLP_ROWS
        inputs = x.split(rows, dim=1) if rows else [x]
        parts = [part + self.feed_forward(self.ffn_norm(part)) for part in inputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
