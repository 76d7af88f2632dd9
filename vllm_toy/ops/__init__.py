"""2D RoPE and packed per-image attention. The tensors' device picks the back end."""

from vllm_toy.ops.interface import (
    apply_rotary_emb_vit,
    packed_attention,
    precompute_freqs_real_2d,
)

__all__ = ["apply_rotary_emb_vit", "packed_attention", "precompute_freqs_real_2d"]
