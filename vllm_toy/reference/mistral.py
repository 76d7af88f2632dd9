"""Reads Mistral's own checkpoint format, which transformers does not, for transformers' models.

The format has three parts, in this order below: params.json, consolidated.safetensors, and a
tokenizer of mistral_common. That package is slow to import, so only its users import it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from vllm_toy.errors import InputError
from vllm_toy.reference.decoding import MediaOptions, Options, merged, picture_of
from vllm_toy.reference.media import Prompt
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference, first_line

if TYPE_CHECKING:
    from mistral_common.protocol.instruct.chunk import ImageChunk
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

# Keys of params.json that have no bearing on what the model computes.
_IGNORED = {"dropout", "max_batch_size", "max_seq_len", "model_parallel"}
_IGNORED |= {"image_break_token_id", "image_end_token_id", "max_image_size"}  # The tokenizer's.
# Some checkpoints spell out what holds for all that are mapped.
_IMPLIED = {"causal": True, "use_biases": False, "activation": "silu", "model_type": "transformer"}
_VISION_EPS = 1e-5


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


class _VisionEncoder(_Strict):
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
    vision_encoder: _VisionEncoder | None = None


def config_from_params(stored: Mapping[str, object]) -> PreTrainedConfig:
    """Map params.json to a configuration of transformers. Any unknown key is refused."""
    try:
        params = msgspec.convert(_without_defaults(stored), _Params)
    except msgspec.ValidationError as error:
        raise _unmapped(str(error)) from None
    config = _text_config(params)
    if params.vision_encoder is not None:
        config = _with_vision_tower(config, params.vision_encoder)
    if params.quantization is not None:
        config.quantization_config = {"quant_method": "fp8"}
    return config


def _unmapped(why: str) -> NoReference:
    return NoReference(f"its params.json does not map to a model of transformers ({why})")


def _without_defaults(stored: Mapping[str, object]) -> dict[str, object]:
    """Drop the keys that are None, ignored or implied, at every depth."""
    return {
        name: _without_defaults(value) if isinstance(value, Mapping) else value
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


def _with_vision_tower(text: PreTrainedConfig, tower: _VisionEncoder) -> PreTrainedConfig:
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
    if text.rms_norm_eps != _VISION_EPS:  # transformers gives the merger's norm the text's.
        raise _unmapped(f"with a patch merger, `norm_eps` must be {_VISION_EPS}")
    return transformers.Mistral3Config(**shared, spatial_merge_size=tower.spatial_merge_size)


_VISION_PREFIX = "vision_encoder"
_OUTSIDE_DECODER = {
    _VISION_PREFIX: "model.vision_tower",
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
    """The name in transformers' model of a tensor of consolidated.safetensors."""
    first, *rest = stored_name.split(".")
    if first in _OUTSIDE_DECODER:
        return ".".join([_OUTSIDE_DECODER[first], *(_EVERYWHERE.get(x, x) for x in rest)])
    decoder = "model.language_model" if hasattr(config, "vision_config") else "model"
    return ".".join([decoder, *(_IN_DECODER.get(x, x) for x in (first, *rest))])


def reordered(stored_name: str, weight: Tensor, config: PreTrainedConfig) -> Tensor:
    """Reorder a query or key weight, `[heads * head_dim, hidden]`, for transformers' RoPE.

    Mistral's RoPE pairs adjacent channels of a head, and transformers' pairs its halves.
    """
    if not stored_name.endswith((".wq.weight", ".wk.weight")):
        return weight
    owner = (
        config.vision_config if stored_name.startswith(_VISION_PREFIX) else config.get_text_config()
    )
    heads = weight.split(owner.head_dim)  # Each [head_dim, hidden].
    return torch.cat([rows for head in heads for rows in (head[0::2], head[1::2])])


def tokenizer_files() -> list[str]:
    """The names that mistral_common's tokenizer file may have, the newest first."""
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    versions = [x.value + end for x in reversed(TokenizerVersion) for end in ("m1", "")]
    return ["tekken.json", *(f"tokenizer.model.{x}" for x in versions), "tokenizer.model"]


def load_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    from transformers import MistralCommonBackend

    try:
        return MistralCommonBackend(path)
    except Exception as error:  # Each tokenizer library has its own errors.
        raise NoReference(f"mistral_common cannot load {path.name}: {first_line(error)}") from None


@dataclass(frozen=True)
class MistralReader:
    """A `MediaReader` on mistral_common's tokenizer, which also makes the pixel values."""

    tokenizer: "MistralTokenizer"
    media_options: MediaOptions
    modalities: frozenset[str] = frozenset({"image"})

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, media_options: MediaOptions) -> "MistralReader":
        is_mistral = isinstance(tokenizer, transformers.MistralCommonBackend)
        if not is_mistral or tokenizer.tokenizer.instruct_tokenizer.image_encoder is None:
            raise NoReference("it has no tokenizer of Mistral's that reads images")
        return cls(tokenizer.tokenizer, media_options)

    def question(self, text: str, media: Sequence[Media]) -> tuple[int, ...]:
        from mistral_common.protocol.instruct.chunk import TextChunk
        from mistral_common.protocol.instruct.messages import UserMessage
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        content = [*map(self._chunk, media), TextChunk(text=text)]
        request = ChatCompletionRequest(messages=[UserMessage(content=content)])
        return tuple(self.tokenizer.encode_chat_completion(request).tokens)

    def inputs(
        self,
        prompt: Prompt,
        media: Sequence[Media],
        options: Options | None = None,
        media_options: MediaOptions | None = None,
    ) -> dict[str, Tensor]:
        if isinstance(prompt, str):
            raise InputError(
                "in the Mistral format, text cannot place images. Give prompt_token_ids from "
                "mistral_common's encode_chat_completion, or the images alone"
            )
        encoder = self.tokenizer.instruct_tokenizer.image_encoder
        pictures = [torch.tensor(encoder(self._chunk(x, media_options)).image) for x in media]
        sizes = torch.tensor([picture.shape[1:] for picture in pictures])  # Heights and widths.
        height, width = sizes.amax(dim=0).tolist()
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in pictures]
        return {
            "input_ids": torch.tensor([prompt]),
            "pixel_values": torch.stack(padded).float(),
            "image_sizes": sizes,
        }

    def _chunk(self, item: Media, media_options: MediaOptions | None = None) -> "ImageChunk":
        from mistral_common.protocol.instruct.chunk import ImageChunk

        return ImageChunk(image=picture_of(item, merged(self.media_options, media_options)))
