"""Facts about single model families that their configurations do not state, in one table.

No other code compares a `model_type` with a name. A new kind of quirk is a field of `Quirks`, and
a new family is a row of `QUIRKS`. This module imports neither torch nor transformers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class InlineAttention(NamedTuple):
    """An attention module of transformers that holds its own formula, with no window or softcap."""

    class_name: str
    scale_of: Callable[[Any], float]  # Gets the module.


@dataclass(frozen=True)
class Quirks:
    """How one family differs from the usual. The defaults describe a family that has no row."""

    # Which channels RoPE rotates together in transformers. "stated" leaves it to the
    # configuration's `rope_interleave`. None is unknown: `check_rope` then assumes halves, and
    # shadow mode accepts either.
    rope_pairing: Literal["halves", "adjacent", "stated"] | None = None
    # vLLM's own model reorders the weights into the other pairing, and its Transformers back end
    # does not, so either pairing is right in an engine.
    engine_may_change_pairing: bool = False
    # RoPE turns the other way, or orders its frequencies or axes in a way that we do not model.
    has_own_rope: bool = False
    # M-RoPE's sections are interleaved unless `mrope_interleaved` says otherwise.
    interleaves_mrope: bool = False
    # Under M-RoPE an image's tokens share one time, and text resumes after the grid's longer side.
    places_images_on_grid: bool = False
    # Under M-RoPE a video is one run of tokens, which vLLM and transformers place differently.
    has_video_times: bool = False

    # The family calls no attention function, so its scale is read from this module.
    inline_attention: InlineAttention | None = None
    # vLLM makes the sliding window one key wider than transformers does, on purpose.
    engine_widens_window: bool = False
    # An image's tokens see each other, and no other token looks ahead.
    has_known_image_mask: bool = False
    # The layers with a state are Qwen's gated delta net, which the host platform can run.
    has_gated_delta_net: bool = False

    # Some tokens of a text see later ones, unless the configuration's `prefix_lm` denies it.
    looks_ahead: bool = False
    # vLLM's server writes its chats with Harmony, and not with the chat template.
    uses_harmony: bool = False

    # `AutoConfig` reads the configuration as this `model_type` if it has `layer_types`.
    type_with_layer_types: str | None = None
    # Of a vision configuration: the processor pads images to one size, and the tower packs them
    # into one sequence without that padding.
    packs_images: bool = False


_HALVES = Quirks(rope_pairing="halves")
_ADJACENT = Quirks(rope_pairing="adjacent")
_QWEN2_VL = Quirks(rope_pairing="halves", places_images_on_grid=True, has_video_times=True)

# By `model_type`. A text configuration, NAME_text, shares the row of NAME unless it has its own.
QUIRKS: Mapping[str, Quirks] = {
    "afmoe": _HALVES,
    "apertus": _HALVES,
    "arcee": _HALVES,
    "bamba": _HALVES,
    "bitnet": _HALVES,
    "bloom": Quirks(
        inline_attention=InlineAttention("BloomAttention", lambda x: x.inv_norm_factor)
    ),
    "codegen": _ADJACENT,
    "cohere": _ADJACENT,
    "cohere2": Quirks(rope_pairing="adjacent", engine_widens_window=True),
    "cohere2_moe": Quirks(rope_pairing="adjacent", engine_widens_window=True),
    "cohere_compass": Quirks(has_own_rope=True),
    "cosmos3_edge": Quirks(interleaves_mrope=True),
    "cwm": _HALVES,
    "deepseek_v2": _ADJACENT,
    "deepseek_v3": Quirks(rope_pairing="stated"),
    "deepseek_v4": Quirks(has_own_rope=True),
    "diffusion_gemma": Quirks(looks_ahead=True),
    "dots1": _HALVES,
    "ernie4_5": _ADJACENT,
    "ernie4_5_moe": _ADJACENT,
    "ernie4_5_moe_vl": Quirks(has_own_rope=True),
    "ernie4_5_vl_moe": Quirks(has_own_rope=True),
    "exaone4": _HALVES,
    "exaone_moe": _HALVES,
    "falcon": Quirks(
        rope_pairing="halves",
        inline_attention=InlineAttention("FalconAttention", lambda x: x.inv_norm_factor),
    ),
    "falcon_h1": _HALVES,
    "flex_olmo": _HALVES,
    "gemma": _HALVES,
    "gemma2": _HALVES,
    "gemma3": Quirks(rope_pairing="halves", has_known_image_mask=True),
    "gemma3_text": _HALVES,  # Without images, so without their mask.
    "gemma4": Quirks(has_known_image_mask=True),
    "gemma4_text": Quirks(),  # Without images, so without their mask.
    "glm": _ADJACENT,
    "glm4": _ADJACENT,
    "glm4_moe": _HALVES,
    "glm4v": _ADJACENT,
    "glm_ocr": _ADJACENT,
    "gpt_neox": _HALVES,
    "gpt_oss": Quirks(rope_pairing="halves", uses_harmony=True),
    "gptj": Quirks(
        rope_pairing="adjacent",
        inline_attention=InlineAttention("GPTJAttention", lambda x: x.head_dim**-0.5),
    ),
    "granite": _HALVES,
    "granite_swa": _HALVES,
    "granitemoe": _HALVES,
    "granitemoehybrid": _HALVES,
    "granitemoeshared": _HALVES,
    "helium": _ADJACENT,
    "hrm_text": Quirks(looks_ahead=True),
    "hunyuan_v1_dense": _HALVES,
    "hunyuan_v1_moe": _HALVES,
    "hunyuan_vl": Quirks(has_own_rope=True),
    "hy_v4_vl": Quirks(has_own_rope=True),
    "jais2": _HALVES,
    "lfm2": _HALVES,
    "lfm2_moe": _HALVES,
    "llama": _HALVES,
    "llama4": Quirks(rope_pairing="adjacent", engine_may_change_pairing=True),
    "minimax_m2": _HALVES,
    "ministral": _HALVES,
    "ministral3": _HALVES,
    "mistral": Quirks(rope_pairing="halves", type_with_layer_types="ministral"),
    "mixtral": _HALVES,
    "mpt": Quirks(inline_attention=InlineAttention("MptAttention", lambda x: x.softmax_scale)),
    "nanochat": Quirks(has_own_rope=True),
    "nemotron": _HALVES,
    "neomme": Quirks(has_own_rope=True),
    "olmo": _HALVES,
    "olmo2": _HALVES,
    "olmo3": _HALVES,
    "olmoe": _HALVES,
    "persimmon": _HALVES,
    "phi": _HALVES,
    "phi3": _HALVES,
    "phimoe": _HALVES,
    "pixtral": Quirks(packs_images=True),
    "qwen2": _HALVES,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _HALVES,
    "qwen2_vl": _QWEN2_VL,
    "qwen3": _HALVES,
    "qwen3_5": Quirks(
        rope_pairing="halves",
        interleaves_mrope=True,
        places_images_on_grid=True,
        has_gated_delta_net=True,
    ),
    "qwen3_5_moe": Quirks(
        rope_pairing="halves",
        interleaves_mrope=True,
        places_images_on_grid=True,
        has_gated_delta_net=True,
    ),
    "qwen3_moe": _HALVES,
    "qwen3_next": Quirks(rope_pairing="halves", has_gated_delta_net=True),
    "qwen3_omni_moe": Quirks(interleaves_mrope=True),
    "qwen3_vl": Quirks(rope_pairing="halves", interleaves_mrope=True, places_images_on_grid=True),
    "qwen3_vl_moe": Quirks(
        rope_pairing="halves", interleaves_mrope=True, places_images_on_grid=True
    ),
    "qwen4_exp": Quirks(interleaves_mrope=True),
    "seed_oss": _HALVES,
    "shieldgemma2": Quirks(has_known_image_mask=True),
    "smollm3": _HALVES,
    "stablelm": _HALVES,
    "starcoder2": _HALVES,
    "transformer": _HALVES,  # Mistral's own format. vLLM reorders its weights into halves.
    "vaultgemma": _HALVES,
}


def family_of(model_type: object) -> str:
    """The name that a multimodal model shares with its text configuration."""
    return str(model_type).removesuffix("_text")


def quirks_of(model_type: object) -> Quirks:
    """The row for a `model_type`, or the defaults if that is unknown or None."""
    return QUIRKS.get(str(model_type)) or QUIRKS.get(family_of(model_type)) or Quirks()
