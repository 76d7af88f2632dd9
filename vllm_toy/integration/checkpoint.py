"""Which checkpoint an engine loaded and in which number formats, as a reference needs them."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from vllm_toy.integration import coverage
from vllm_toy.integration.verify_calls import WorkerDescription
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.quantisation import linear_format, quantisation_of
from vllm_toy.reference.source import Formats, NoReference, Source
from vllm_toy.reference.without_model import CheckpointWithoutModel

NEW_WEIGHTS = "its weights were updated after they were loaded"
# With these, kernels for quantised weights round their inputs too.
_INPUT_SETTINGS = ("VLLM_MARLIN_INPUT_DTYPE", "VLLM_HUMMING_INPUT_QUANT_CONFIG")


def _revision(revision: str | None, pins: bool = True) -> str | None:
    """The revision as a plain string. With `pins`, the commit that vLLM loaded, if it knows."""
    if revision is None:
        return None
    return str(getattr(revision, "resolved", revision) if pins else revision)


def _location_of(model_config: Any, download_dir: str | None) -> Source:
    multimodal = model_config.multimodal_config
    return Source(
        model=model_config.model,
        # A configuration from another repository has the same branch, but not the same commit.
        revision=_revision(model_config.revision, pins=model_config.hf_config_path is None),
        trust_remote_code=model_config.trust_remote_code,
        max_model_len=model_config.max_model_len,
        processor_options=dict(getattr(multimodal, "mm_processor_kwargs", None) or {}),
        download_dir=download_dir,
        config_path=model_config.hf_config_path,
        tokenizer=None if model_config.tokenizer == model_config.model else model_config.tokenizer,
        tokenizer_revision=_revision(model_config.tokenizer_revision),
        code_revision=_revision(model_config.code_revision, pins=False),
        has_mistral_images="PixtralForConditionalGeneration" in model_config.architectures,
        media_options=dict(getattr(multimodal, "media_io_kwargs", None) or {}),
    )


def source_of(model_config: Any, download_dir: str | None = None) -> Source:
    """Where a reference finds the engine's checkpoint, with the user's overrides."""
    source = _location_of(model_config, download_dir)
    overrides = model_config.hf_overrides
    if callable(overrides):
        before = Checkpoint(source).config
        after = overrides(copy.deepcopy(before))
        overrides = _changes(before.to_dict(), after.to_dict())
    source.overrides.update(overrides or {})
    if source.overrides:
        _require_same_theta(
            Checkpoint(source).config.get_text_config(), model_config.hf_text_config
        )
    return source


def checkpoint_without_model(model_config: Any, download_dir: str | None) -> Checkpoint:
    """Open the checkpoint of an engine that has no reference. vLLM states the vocabulary's size."""
    source = _location_of(model_config, download_dir)
    if not callable(model_config.hf_overrides):
        source.overrides.update(model_config.hf_overrides or {})
    checkpoint = CheckpointWithoutModel(source)
    checkpoint.config.get_text_config().vocab_size = model_config.get_vocab_size()
    return checkpoint


def _require_same_theta(asked: Any, running: Any) -> None:
    """Refuse a reference if vLLM dropped an overridden `rope_theta`. No device is to blame.

    vLLM can drop one that stands apart from the scaling.
    """
    ours = (getattr(asked, "rope_parameters", None) or {}).get("rope_theta")
    theirs = (getattr(running, "rope_parameters", None) or {}).get("rope_theta")
    if ours is not None and hasattr(running, "rope_parameters") and ours != theirs:
        raise NoReference(
            f"after --hf-overrides, vLLM's rope_theta is {theirs}, not {ours}; "
            "state it inside rope_parameters"
        )


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in after.items() if before.get(name) != value}


def formats_of(vllm_config: Any, description: WorkerDescription) -> Formats:
    """The engine's number formats. Raises `NoReference` for one that we cannot imitate."""
    model = vllm_config.model_config
    cache = vllm_config.cache_config.cache_dtype
    if cache not in coverage.KNOWN_CACHES:
        raise NoReference(f"its KV cache is {cache}, whose rounding we cannot imitate")
    declared = quantisation_of(model.hf_config)
    kv_cache = coverage.FLOAT8_CACHES.get(cache)
    if declared is not None:
        settings = [name for name in _INPUT_SETTINGS if os.environ.get(name)]
        if getattr(model, "quantization_config", None):
            settings.append("--quantization-config")
        if settings:
            raise NoReference(f"{settings[0]} changes its quantisation, which we cannot imitate")
        if cache == "auto":
            kv_cache = declared.kv_cache
    return Formats(
        dtype=str(model.dtype).removeprefix("torch."),
        kv_cache=kv_cache,
        linear=linear_format(declared, description.quantization),
        rounds_logits=description.rounds_logits,
        uses_tf32=description.uses_tf32,
        masked_token_ids=tuple(getattr(model, "masked_token_ids", None) or ()),
    )


def can_compare_with_itself(model_config: Any, load_format: str, scheduler_cls: object) -> bool:
    """Whether its answers, sent again as prompts, have to give the same logprobs.

    Dummy weights are so small that all their logprobs are equal.
    """
    generates = model_config.runner_type == "generate" and not model_config.is_encoder_decoder
    is_causal = coverage.is_causal(model_config.hf_text_config)
    is_causal = is_causal and "PrefixLM" not in str(scheduler_cls)
    is_diffusion = getattr(model_config, "is_diffusion", False)
    return generates and is_causal and not is_diffusion and load_format != "dummy"


def why_no_reference(vllm_config: Any, has_new_weights: bool) -> str | None:
    """Why the checkpoint cannot say what this engine should compute, if so."""
    model = vllm_config.model_config
    reasons = {
        "its weights are dummies": vllm_config.load_config.load_format == "dummy",
        NEW_WEIGHTS: has_new_weights,
        "it does not generate text": model.runner_type != "generate",
        "it is an encoder-decoder model": model.is_encoder_decoder,
    }
    return coverage.first_reason(reasons)
