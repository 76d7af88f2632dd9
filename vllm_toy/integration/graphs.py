"""Which of an engine's graphs skip Python, and whether calls can be captured inside them."""

import importlib
from typing import Any

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform

# Tokens that a graph keeps of each layer's call, unless every token is checked.
_SAMPLED_ROOM = 64
_MAX_BUFFER_BYTES = 2**30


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


def has_gaudi_graphs(config: Any) -> bool:
    """Whether vllm-gaudi compiles regions or, in lazy mode, captures HPU graphs.

    vLLM's own settings know of neither.
    """
    return current_platform.device_type == "hpu" and not config.model_config.enforce_eager


def hides_attention(config: Any) -> bool:
    """Whether some steps run attention without Python, so that only a capture in graphs sees it."""
    return graphs_hold_attention(config.compilation_config) or has_gaudi_graphs(config)


def calls_every_module(config: Any) -> bool:
    """Whether Python calls every module of the decoder in every step, so that hooks fire."""
    return runs_eagerly(config.compilation_config) and not has_gaudi_graphs(config)


def room(config: Any, keeps_all: bool) -> int:
    """How many tokens each layer's buffers hold inside a graph."""
    fitting = _MAX_BUFFER_BYTES // _bytes_per_token(config)
    return min(_wanted_room(config, keeps_all), fitting)


def _wanted_room(config: Any, keeps_all: bool) -> int:
    if not keeps_all:
        return _SAMPLED_ROOM
    if has_gaudi_graphs(config):
        return config.scheduler_config.max_num_batched_tokens
    return config.compilation_config.max_cudagraph_capture_size


def _bytes_per_token(config: Any) -> int:
    model = config.model_config
    parallel = config.parallel_config
    heads = model.get_num_attention_heads(parallel) + model.get_num_kv_heads(parallel)
    per_layer = 2 * heads * model.get_head_size() * model.dtype.itemsize
    return model.get_num_layers(parallel) * per_layer


def _why_not_on_gaudi(config: Any) -> str | None:
    habana = importlib.import_module("habana_frameworks.torch.utils.internal")
    if habana.is_lazy():
        return "lazy mode's HPU graphs cannot hold its taps"
    # A prompt that does not fit the buffers takes its keys from the cache.
    if config.model_config.runner_type == "pooling":
        return "compiled blocks keep too few of a prompt's keys, and a pooling model caches none"
    if config.cache_config.cache_dtype == "fp8_inc":
        return "compiled blocks keep too few of a prompt's keys, and an fp8_inc cache is unreadable"
    return None


def why_not_in_graphs(config: Any, keeps_all: bool) -> str | None:
    """Why attention cannot be captured inside this engine's graphs, if so."""
    device = current_platform.device_type
    if device not in ("cuda", "hpu"):
        return f"graphs on {device} cannot hold its taps"
    if config.model_config.use_mla:
        return "graphs cannot hold its taps on multi-head latent attention"
    needed = _wanted_room(config, keeps_all) * _bytes_per_token(config)
    if needed > _MAX_BUFFER_BYTES:
        return f"to check every token inside graphs would take {needed / 2**30:.1f} GiB of buffers"
    return _why_not_on_gaudi(config) if device == "hpu" else None
