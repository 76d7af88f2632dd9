"""The tensors of consolidated.safetensors, as transformers' models name and order them."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

_TOWER = "vision_encoder"
_OUTSIDE_DECODER = {
    _TOWER: "model.vision_tower",
    "pre_mm_projector_norm": "model.multi_modal_projector.norm",
    "patch_merger": "model.multi_modal_projector.patch_merger",
    "vision_language_adapter": "model.multi_modal_projector",
    "output": "lm_head",
}
_EVERYWHERE = {
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "w_in": "linear_1",
    "w_out": "linear_2",
}
_IN_DECODER = _EVERYWHERE | {
    "tok_embeddings": "embed_tokens",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "feed_forward": "mlp",
    "ffn_norm": "post_attention_layernorm",
}


def renamed(stored_name: str, config: PreTrainedConfig) -> str:
    first, *rest = stored_name.split(".")
    if first in _OUTSIDE_DECODER:
        return ".".join([_OUTSIDE_DECODER[first], *(_EVERYWHERE.get(x, x) for x in rest)])
    decoder = "model.language_model" if hasattr(config, "vision_config") else "model"
    return ".".join([decoder, *(_IN_DECODER.get(x, x) for x in (first, *rest))])


def reordered(stored_name: str, weight: Tensor, config: PreTrainedConfig) -> Tensor:
    """Mistral's RoPE turns a head's neighbours together, and transformers' turns its halves."""
    if not stored_name.endswith((".wq.weight", ".wk.weight")):
        return weight
    owner = config.vision_config if stored_name.startswith(_TOWER) else config.get_text_config()
    heads = weight.split(owner.head_dim)  # Each [head_dim, hidden].
    return torch.cat([rows for head in heads for rows in (head[0::2], head[1::2])])
