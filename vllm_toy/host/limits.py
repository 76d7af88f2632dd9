"""What the host platform does not support, refused by name before it can fail obscurely."""

from typing import TYPE_CHECKING, Any

from vllm_toy.errors import UnsupportedError
from vllm_toy.reference.quirks import quirks_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse(asked_for: dict[str, object]) -> None:
    """Fail, naming each feature whose value is true."""
    refused = [name for name, wanted in asked_for.items() if wanted]
    if refused:
        raise UnsupportedError(f"the host platform does not support {', '.join(refused)}")


def check_config(config: "VllmConfig") -> None:
    model = config.model_config
    if model is None:
        return
    parallel = config.parallel_config
    backend = config.attention_config.backend
    cache_dtype = config.cache_config.cache_dtype
    cache_dtypes = ("auto", "fp8", "fp8_e4m3", str(model.dtype).removeprefix("torch."))
    asked_for = {
        f"quantised weights ({model.quantization})": model.quantization,
        f"the KV cache dtype {cache_dtype}": cache_dtype not in cache_dtypes,
        f"the attention back end {getattr(backend, 'name', backend)}": backend,
        "sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "state-space layers, or linear attention other than Qwen's": (
            (model.is_hybrid or model.is_attention_free)
            and not quirks_of(model.hf_text_config.model_type).has_gated_delta_net
        ),
        "--use-replayssm": config.cache_config.use_replayssm,
        "expert load balancing": parallel.enable_eplb,
        "encoder-decoder models": model.is_encoder_decoder,
        "pooling models": model.runner_type == "pooling",
        "sleep mode": model.enable_sleep_mode,
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "KV transfer": config.kv_transfer_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
    }
    refuse(asked_for)


def check_request(params: Any) -> None:
    """Refuse what would overflow the sampler's tables, where it would stop the engine."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.worker.cpu import logits_processors as sampler

    stops = params.all_stop_token_ids if params.min_tokens else None
    for name, entries, limit in (
        ("allowed_token_ids", params.allowed_token_ids, sampler.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, sampler.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", stops, sampler.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if entries and len(entries) > limit:
            raise VLLMValidationError(
                f"the host platform supports at most {limit} entries in {name}",
                parameter=name,
                value=len(entries),
            )
