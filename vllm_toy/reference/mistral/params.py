"""Reads params.json into one of transformers' configurations. Any key unknown here is refused."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import transformers
from transformers import PreTrainedConfig

from vllm_toy.reference.source import NoReference

# These have no bearing on what the model computes.
_IGNORED = {"dropout", "max_batch_size", "max_seq_len", "model_parallel"}
_IGNORED |= {"image_break_token_id", "image_end_token_id", "max_image_size"}  # The tokenizer's.
# Some checkpoints spell out what holds for all that are mapped.
_IMPLIED = {"causal": True, "use_biases": False, "activation": "silu", "model_type": "transformer"}
_TOWER_EPS = 1e-5


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Yarn(_Strict):
    factor: float
    original_max_position_embeddings: int
    beta: float = 32.0
    alpha: float = 1.0
    apply_scale: bool = True


class _QueryScaling(_Strict):
    original_max_position_embeddings: int
    beta: float


class _Float8(_Strict):
    qformat_weight: Literal["fp8_e4m3"]
    qscheme_act: Literal["TENSOR", "NO_SCALES"] = "TENSOR"


class _Tower(_Strict):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_channels: int
    image_size: int
    patch_size: int
    rope_theta: float
    image_token_id: int
    adapter_bias: bool = True
    mm_projector_id: Literal["", "patch_merge"] = ""
    spatial_merge_size: int = 1
    add_pre_mm_projector_layer_norm: bool = False


class _Params(_Strict):
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    norm_eps: float
    rope_theta: float
    vocab_size: int
    head_dim: int | None = None
    max_position_embeddings: int = 128_000
    sliding_window: int | list[int | None] | None = None  # A list repeats over the layers.
    tied_embeddings: bool = False
    dtype: str | None = None
    yarn: _Yarn | None = None
    llama_4_scaling: _QueryScaling | None = None
    quantization: _Float8 | None = None
    vision_encoder: _Tower | None = None


def config_from_params(stored: Mapping[str, object]) -> PreTrainedConfig:
    try:
        params = msgspec.convert(_telling(stored), _Params)
    except msgspec.ValidationError as error:
        raise _unmapped(str(error)) from None
    config = _text_config(params)
    if params.vision_encoder is not None:
        config = _with_tower(config, params.vision_encoder)
    if params.quantization is not None:
        config.quantization_config = {"quant_method": "fp8"}
    return config


def _unmapped(why: str) -> NoReference:
    return NoReference(f"its params.json does not map to a model of transformers ({why})")


def _telling(stored: Mapping[str, object]) -> dict[str, object]:
    """Without the keys that say nothing."""
    return {
        name: _telling(value) if isinstance(value, Mapping) else value
        for name, value in stored.items()
        if value is not None and name not in _IGNORED and _IMPLIED.get(name) != value
    }


def _rope(params: _Params) -> dict[str, object]:
    yarn = params.yarn
    if yarn is None:
        return {"rope_type": "default", "rope_theta": params.rope_theta}
    rope = {
        "rope_type": "yarn",
        "rope_theta": params.rope_theta,
        "factor": yarn.factor,
        "original_max_position_embeddings": yarn.original_max_position_embeddings,
        "beta_fast": yarn.beta,
        "beta_slow": yarn.alpha,
    }
    return rope if yarn.apply_scale else rope | {"attention_factor": 1.0}


def _text_config(params: _Params) -> PreTrainedConfig:
    rope = _rope(params)
    shared = {
        "hidden_size": params.dim,
        "intermediate_size": params.hidden_dim,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads,
        "head_dim": params.head_dim or params.dim // params.n_heads,
        "rms_norm_eps": params.norm_eps,
        "vocab_size": params.vocab_size,
        "max_position_embeddings": params.max_position_embeddings,
        "tie_word_embeddings": params.tied_embeddings,
        "rope_parameters": rope,
        "dtype": params.dtype,
    }
    window = params.sliding_window
    scaling = params.llama_4_scaling
    if scaling is not None:
        # transformers has one length for both.
        if scaling.original_max_position_embeddings != rope.get("original_max_position_embeddings"):
            raise _unmapped("`llama_4_scaling` needs `yarn` with the same original length")
        if isinstance(window, list):
            raise _unmapped("`llama_4_scaling` needs one `sliding_window` for all layers")
        rope["llama_4_scaling_beta"] = scaling.beta
        return transformers.Ministral3Config(**shared, sliding_window=window)
    if not isinstance(window, list):
        return transformers.MistralConfig(**shared, sliding_window=window)
    sizes = set(window) - {None}
    if len(sizes) != 1:
        raise _unmapped("the list `sliding_window` needs one size")
    pattern = ["sliding_attention" if size else "full_attention" for size in window]
    layer_types = [pattern[layer % len(pattern)] for layer in range(params.n_layers)]
    return transformers.MinistralConfig(
        **shared, sliding_window=sizes.pop(), layer_types=layer_types
    )


def _with_tower(text: PreTrainedConfig, tower: _Tower) -> PreTrainedConfig:
    vision = transformers.PixtralVisionConfig(
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        num_hidden_layers=tower.num_hidden_layers,
        num_attention_heads=tower.num_attention_heads,
        num_channels=tower.num_channels,
        image_size=tower.image_size,
        patch_size=tower.patch_size,
        rope_theta=tower.rope_theta,
        hidden_act="silu",
    )
    shared = {
        "text_config": text,
        "vision_config": vision,
        "image_token_index": tower.image_token_id,
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": tower.adapter_bias,
        "tie_word_embeddings": text.tie_word_embeddings,
    }
    merges = tower.mm_projector_id == "patch_merge"
    if merges != tower.add_pre_mm_projector_layer_norm:
        raise _unmapped("`mm_projector_id` and `add_pre_mm_projector_layer_norm` go together")
    if not merges:
        return transformers.LlavaConfig(**shared, vision_feature_select_strategy="full")
    if text.rms_norm_eps != _TOWER_EPS:  # transformers gives the merger's norm the text's.
        raise _unmapped(f"with a patch merger, `norm_eps` must be {_TOWER_EPS}")
    return transformers.Mistral3Config(**shared, spatial_merge_size=tower.spatial_merge_size)
