"""The attention kernel and the steps that all towers share, and Pixtral's block and attention.

vLLM builds the modules and loads their weights. These classes then take their place, so they
have no constructors, and the annotations list the children that they inherit. `vllm-toy parity`
runs them too, so this module needs no vLLM.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.ops import hpu
from vllm_toy.ops.interface import backend_for


class PaddedWindows(NamedTuple):
    """Padded images whose patches see only their own window."""

    is_real: Tensor
    mask: Tensor  # From `hpu.window_mask`.


# The lengths of packed images or windows. For padded images, a boolean [L] or [B, L] that marks
# real patches, or their windows.
ImageLayout = list[int] | Tensor | PaddedWindows


class PackedAttention(nn.Module):
    """Attention within each image or window. It is a module so that shadow mode can tap it."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, images: ImageLayout) -> Tensor:
        """Attend as `images` allows. Tensors and the result are `[N, H, D]`."""
        if isinstance(images, PaddedWindows):
            return hpu.attend_in_windows(query, key, value, images.mask)
        if isinstance(images, Tensor):
            return hpu.attend_padded(query, key, value, images)
        return ops.packed_attention(query, key, value, images)


def apply_in_chunks(step: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an MLP to `x`, `[B, N, hidden]`, as many rows at a time as suit the device."""
    rows = backend_for(x.device).MLP_ROWS
    if rows is None or x.shape[:2].numel() <= rows:
        return step(x)
    parts = x.flatten(0, 1)[None].split(rows, dim=1)
    return torch.cat([step(part) for part in parts], dim=1).view(x.shape)


class PixtralAttention(nn.Module):
    # vLLM's linear layers return their bias too.
    qkv_proj: nn.Module
    o_proj: nn.Module
    n_heads: int  # On this rank.
    head_dim: int
    attn: PackedAttention
    interleaved: bool

    def forward(self, x: Tensor, cos_sin: Tensor, images: ImageLayout) -> Tensor:
        """Project, rotate and attend. `x` is `[1, N, hidden]` and `cos_sin` `[N, D]`."""
        qkv, _ = self.qkv_proj(x)
        query, key, value = qkv.view(-1, 3, self.n_heads, self.head_dim).unbind(1)
        query, key = ops.apply_rotary_emb_vit(query, key, cos_sin, self.interleaved)
        attended = self.attn(query, key, value, images)
        output, _ = self.o_proj(attended.flatten(1)[None])
        return output


class PixtralBlock(nn.Module):
    attention: PixtralAttention
    attention_norm: nn.Module
    feed_forward: nn.Module
    ffn_norm: nn.Module

    def forward(self, x: Tensor, cos_sin: Tensor, images: ImageLayout) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos_sin, images)
        return apply_in_chunks(lambda part: part + self.feed_forward(self.ffn_norm(part)), x)
