"""The features that an engine has on and that neither `verify` nor shadow mode checks."""

from typing import Any, NamedTuple

# The part of a configuration that shows a modality, where vLLM's own limit may be a default.
_MODALITY_FIELDS = {
    "video": ("video_token_id", "video_token_index"),
    "audio": ("audio_config", "audio_token_id", "audio_token_index"),
}


class Feature(NamedTuple):
    what: str
    why: str  # Why a verdict says nothing of it.


SAMPLER = Feature("the sampler", "temperature, truncation, penalties and masks are not judged")
TOKENIZER = Feature("the tokenizer and the chat template", "checks start from token ids")


def modalities_of(hf_config: Any) -> list[str]:
    """Those besides text and images."""
    configs = (hf_config, getattr(hf_config, "thinker_config", None))
    return [
        modality
        for modality, fields in _MODALITY_FIELDS.items()
        if any(getattr(config, x, None) is not None for config in configs for x in fields)
    ]


def unchecked_modality(modality: str) -> Feature:
    return Feature(modality, "the reference reads only text and images")


def features_on(vllm_config: Any) -> list[Feature]:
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
        Feature("watermarking", "it is part of the sampler"): (
            getattr(vllm_config, "watermark_config", None)
        ),
        Feature("the acceptance of drafts under sampling", "it is part of the sampler"): (
            vllm_config.speculative_config
        ),
        Feature("sleep mode", "no check puts the engine to sleep"): model.enable_sleep_mode,
        Feature("the rebalancing of experts", "no check makes the engine move them"): (
            vllm_config.parallel_config.enable_eplb
        ),
    }
    features = [SAMPLER] if model.runner_type == "generate" else []
    features.append(TOKENIZER)
    if multimodal is not None:
        modalities = modalities_of(model.hf_config)
        features += [
            unchecked_modality(x) for x in modalities if multimodal.get_limit_per_prompt(x)
        ]
    return features + [feature for feature, is_on in optional.items() if is_on]
