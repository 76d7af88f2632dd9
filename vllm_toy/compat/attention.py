"""What a model asked of each of vLLM's decoder attention layers, and whether we can check it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from vllm_toy.compat.patching import wrap
from vllm_toy.compat.version import vllm_release

_ARGUMENTS = "_vllm_toy_arguments"
_FLOAT8 = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_inc": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_UNQUANTISED = ("auto", "float16", "bfloat16", "float32")
# Arguments for the back end that do not change the formula, or that we follow.
_KNOWN_EXTRAS = ("sinks", "layer_idx", "block_m", "block_n")


def _remember(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    bound = inspect.signature(original).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    setattr(layer, _ARGUMENTS, {name: x for name, x in bound.arguments.items() if name != "self"})


def remember_arguments() -> None:
    """A layer hands its scale and the like to the back end, whose copy we cannot trust."""
    wrap(Attention, "__init__", _remember, "self", "num_heads", "head_size", "scale")


@dataclass(frozen=True)
class Formula:
    """Keywords for `check_attention`."""

    spec: dict[str, Any]
    per_head: dict[str, Tensor]  # Each [H], on the CPU.
    cache_dtype: str | None  # If quantised.


def formula(layer: Any, model_config: Any) -> Formula:
    given = getattr(layer, _ARGUMENTS)
    if vllm_release() < (0, 35) and model_config.using_transformers_backend():
        # There, the model states its scale only by writing it to the back end, from warm-up on.
        given = given | {"scale": layer.impl.scale}
    spec = {
        "scale": float(given["scale"]),
        "softcap": given["logits_soft_cap"] or None,
        "window": layer.sliding_window,
    }
    per_head = {
        "alibi_slopes": given["alibi_slopes"],
        "sinks": given["extra_impl_args"].get("sinks"),
    }
    return Formula(
        {name: x for name, x in spec.items() if x is not None},
        {
            name: torch.as_tensor(x).detach().cpu().double()
            for name, x in per_head.items()
            if x is not None
        },
        _FLOAT8.get(layer.kv_cache_dtype),
    )


def why_unchecked(layer: Any) -> str | None:
    ancestry = " ".join(kind.__name__ for kind in type(layer).__mro__)
    if "MLA" in ancestry:
        return "multi-head latent attention (MLA) does not expose per-head keys"
    if "Mamba" in ancestry:
        return "a state-space layer computes no attention"
    if type(layer) is not Attention:
        return f"{type(layer).__name__} is not vLLM's plain causal attention"
    given = getattr(layer, _ARGUMENTS)
    extras = [
        name
        for name, x in given["extra_impl_args"].items()
        if x is not None and name not in _KNOWN_EXTRAS
    ]
    reasons = {
        f"its attention type is {layer.attn_type}": layer.attn_type != "decoder",
        "it reads another layer's KV cache": layer.kv_sharing_target_layer_name,
        "image tokens attend in both directions": getattr(layer, "use_mm_prefix", False),
        "its ALiBi uses square roots": given.get("use_alibi_sqrt"),
        "its queries arrive quantised": given.get("query_pre_quantized"),
        f"its KV cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype
        not in (*_FLOAT8, *_UNQUANTISED),
        f"its back end takes {', '.join(extras)}, which the reference lacks": extras,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def why_all_unchecked(config: Any) -> str | None:
    parallel = config.parallel_config
    splits = ("decode_context_parallel_size", "prefill_context_parallel_size")
    reasons = {
        "speculative decoding moves positions after a step is scheduled": config.speculative_config,
        "context parallelism splits the keys between ranks": any(
            getattr(parallel, name, 1) > 1 for name in splits
        ),
        "micro-batching splits a step": getattr(parallel, "use_ubatching", False),
        "attention is fused with quantisation": getattr(
            config.compilation_config.pass_config, "fuse_attn_quant", False
        ),
        "the model has a window of its own kind": getattr(config.model_config, "rswa_window", None),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def cache_groups(runner: Any) -> dict[str, tuple[int, int]]:
    """By layer name: which of a request's block tables the layer uses, and the block size."""
    return {
        name: (index, getattr(group, "kv_cache_spec", group).block_size)  # 0.26 has the spec.
        for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
        for name in group.layer_names
    }
