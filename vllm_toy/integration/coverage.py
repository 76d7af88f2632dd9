"""What an engine's configuration alone says about which layers can be checked."""

from typing import Any

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode

from vllm_toy.integration.drafts import why_positions_unknown

FLOAT8_CACHES = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_inc": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
KNOWN_CACHES = ("auto", "float16", "bfloat16", "float32", *FLOAT8_CACHES)

SPARSE_MLA = "sparse MLA attends to the keys that its indexer picks"
STATE_SPACE = "a state-space layer computes no attention"
LINEAR_ATTENTION = "linear attention keeps a state, and computes no softmax over keys"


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
    found = (reason for reason, applies in reasons.items() if applies)
    return next(found, None) or why_positions_unknown(config)


def may_have_tower(config: Any) -> bool:
    multimodal = config.model_config.multimodal_config
    return multimodal is not None and not multimodal.language_model_only


def breaks_at_attention(compilation: Any) -> bool:
    """Whether piecewise CUDA graphs leave attention to Python."""
    is_breakable = getattr(compilation, "use_breakable_cudagraph", None)
    if is_breakable is None:  # vLLM 0.26 has only the variable.
        is_breakable = getattr(envs, "VLLM_USE_BREAKABLE_CUDAGRAPH", False)
    return bool(is_breakable) or compilation.is_attention_compiled_piecewise()


def graphs_hold_attention(compilation: Any) -> bool:
    """Whether some steps replay attention from a CUDA graph, which skips Python."""
    mode = compilation.cudagraph_mode
    if mode in (None, CUDAGraphMode.NONE):
        return False
    return mode.has_full_cudagraphs() or not breaks_at_attention(compilation)


def runs_eagerly(compilation: Any) -> bool:
    """Whether Python calls every module in every step. Breakable graphs compile nothing."""
    has_graphs = compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE)
    return compilation.mode == CompilationMode.NONE and not has_graphs
