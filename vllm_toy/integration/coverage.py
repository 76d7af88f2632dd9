"""What an engine's configuration alone says about what can be checked. Needs no vLLM to import."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_toy.reference.quirks import quirks_of

FLOAT8_CACHES = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_inc": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
PLAIN_CACHES = ("auto", "float16", "bfloat16", "float32")
KNOWN_CACHES = (*PLAIN_CACHES, *FLOAT8_CACHES)

# vllm-gaudi sizes these settings for all rows of a step with drafts, and applies them to fewer.
FATAL_WITH_DRAFTS = (
    "temperature",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "allowed_token_ids",
)

SPARSE_MLA = "sparse MLA attends to the keys that its indexer picks"
STATE_SPACE = "a state-space layer computes no attention"
LINEAR_ATTENTION = "linear attention keeps a state, and computes no softmax over keys"
# The part of a configuration that shows a modality, where vLLM's own limit may be a default.
_MODALITY_FIELDS = {
    "video": ("video_token_id", "video_token_index"),
    "audio": ("audio_config", "audio_token_id", "audio_token_index"),
}


def first_reason(reasons: Mapping[str, object]) -> str | None:
    """The first key whose value is true."""
    return next((reason for reason, applies in reasons.items() if applies), None)


def why_decoder_unchecked(config: Any) -> str | None:
    """Why no decoder layer of this engine can be checked, if so."""
    model = config.model_config
    parallel = config.parallel_config
    cache = config.cache_config
    splits = ("decode_context_parallel_size", "prefill_context_parallel_size")
    splits_context = any(getattr(parallel, name, 1) > 1 for name in splits)
    is_diffusion = getattr(model, "is_diffusion", False)
    denies_causality = getattr(model.hf_text_config, "is_causal", True) is False
    is_bidirectional = denies_causality or model.attn_type == "encoder_only"
    is_fused = getattr(config.compilation_config.pass_config, "fuse_attn_quant", False)
    has_odd_cache = cache.cache_dtype not in KNOWN_CACHES and not cache.kv_cache_dtype_skip_layers
    reasons = {
        "a diffusion model's tokens attend in both directions": is_diffusion,
        "the model's configuration says that attention is not causal": is_bidirectional,
        "context parallelism splits the keys between ranks": splits_context,
        "micro-batching splits a step": getattr(parallel, "use_ubatching", False),
        "attention is fused with quantisation": is_fused,
        "the model has a window of its own kind": getattr(model, "rswa_window", None),
        SPARSE_MLA: model.use_mla and hasattr(model.hf_text_config, "index_topk"),
        STATE_SPACE: model.is_attention_free,
        f"its KV cache is {cache.cache_dtype}": has_odd_cache,
    }
    return first_reason(reasons) or why_positions_unknown(config)


def quantised_cache(cache_dtype: str) -> str | None:
    """vLLM's name for a KV cache's format, or None if it is not quantised."""
    return None if cache_dtype in PLAIN_CACHES else cache_dtype


def is_causal(text_config: Any) -> bool:
    """Whether no token of a text sees a later one. In a prefix language model, a prompt's do."""
    quirks = quirks_of(getattr(text_config, "model_type", None))
    looks_ahead = getattr(text_config, "prefix_lm", quirks.looks_ahead)
    denies_it = getattr(text_config, "is_causal", True) is False
    return not (looks_ahead or denies_it)


def is_scheduled_ahead(config: Any) -> bool:
    """Whether a step is scheduled before the drafts of the last one are verified."""
    return config.speculative_config is not None and bool(config.scheduler_config.async_scheduling)


def why_positions_unknown(config: Any) -> str | None:
    """Why only the device knows where a step's tokens stand, if so."""
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        return "adaptive verification chooses on the device which drafts a step holds"
    if not is_scheduled_ahead(config):
        return None
    way_out = "--no-async-scheduling exposes them"
    if not getattr(config, "use_v2_model_runner", True):
        return f"vLLM's older model runner keeps the positions of drafts on the device; {way_out}"
    if config.max_concurrent_batches > 2:
        return f"with over two steps in flight, only the device knows drafts' positions; {way_out}"
    return None


def splits_images(config: Any) -> bool:
    """Whether vLLM deals a step's images out to the ranks, each of which holds the whole tower."""
    return getattr(config.model_config.multimodal_config, "mm_encoder_tp_mode", None) == "data"


def may_have_tower(config: Any) -> bool:
    """Whether the model may load an encoder, of any modality."""
    multimodal = config.model_config.multimodal_config
    return multimodal is not None and not multimodal.language_model_only


class Feature(NamedTuple):
    """Something that an engine does and that neither `verify` nor shadow mode checks."""

    what: str
    why: str  # Why a verdict says nothing of it.


TOKENIZER = Feature("the tokenizer and the chat template", "checks start from token ids")


def modalities_of(hf_config: Any) -> list[str]:
    """The model's modalities besides text and images."""
    configs = (hf_config, getattr(hf_config, "thinker_config", None))
    return [
        modality
        for modality, fields in _MODALITY_FIELDS.items()
        if any(getattr(config, x, None) is not None for config in configs for x in fields)
    ]


def unchecked_modality(modality: str) -> Feature:
    return Feature(modality, "the reference is given none")


def features_on(vllm_config: Any) -> list[Feature]:
    """The unchecked features that this engine has turned on."""
    model = vllm_config.model_config
    multimodal = model.multimodal_config
    moves_blocks = "no check follows the blocks that it saves and loads"
    optional = {
        Feature("prompt embeddings", "the reference is given token ids"): (
            model.enable_prompt_embeds
        ),
        Feature("multimodal embeddings", "the reference is given pixels"): (
            multimodal is not None and multimodal.enable_mm_embeds
        ),
        Feature("the KV connector", moves_blocks): vllm_config.kv_transfer_config,
        Feature("the encoder cache's connector", moves_blocks): vllm_config.ec_transfer_config,
        Feature("custom logits processors", "the reference does not run them"): (
            model.logits_processors
        ),
        Feature("watermarking", "the check of the sampler does not know it"): (
            getattr(vllm_config, "watermark_config", None)
        ),
        Feature("sleep mode", "no check puts the engine to sleep"): model.enable_sleep_mode,
        Feature("the rebalancing of experts", "no check makes the engine move them"): (
            vllm_config.parallel_config.enable_eplb
        ),
    }
    features = []
    if multimodal is not None:
        modalities = modalities_of(model.hf_config)
        features += [
            unchecked_modality(x) for x in modalities if multimodal.get_limit_per_prompt(x)
        ]
    return features + [feature for feature, is_on in optional.items() if is_on]
