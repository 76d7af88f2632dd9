"""What a model asked of each of vLLM's decoder attention layers, and whether we can check it."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_toy.integration import coverage
from vllm_toy.integration.arithmetic import Design
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.version import vllm_release
from vllm_toy.oracle.attention.spec import AttentionSpec

_ARGUMENTS = "_vllm_toy_arguments"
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


def decoder_layers(vllm_config: Any) -> dict[str, Any]:
    """Every layer that attends or keeps a state in its place, by the name that vLLM gave it."""
    registered = vllm_config.compilation_config.static_forward_context
    return {name: x for name, x in registered.items() if isinstance(x, AttentionLayerBase)}


@dataclass(frozen=True)
class Formula:
    """What a layer should compute."""

    spec: AttentionSpec  # For all of this rank's heads, and without any call's positions.
    dtype: torch.dtype


def _per_head(values: Tensor | list[float] | None) -> Tensor | None:
    """`[H]`, on the CPU."""
    return None if values is None else torch.as_tensor(values).detach().cpu().double()


def formula(layer: DecoderAttention, model_config: Any, design: Design) -> Formula:
    given = getattr(layer, _ARGUMENTS)
    scale = given["scale"]
    if vllm_release() < (0, 35) and model_config.using_transformers_backend():
        # There, the model states its scale only by writing it to the back end, from warm-up on.
        scale = layer.impl.scale
    spec = dataclasses.replace(
        design.spec,
        is_causal=True,
        scale=float(scale),
        softcap=given["logits_soft_cap"] or None,
        window=layer.sliding_window,
        alibi_slopes=_per_head(given["alibi_slopes"]),
        sinks=_per_head(given["extra_impl_args"].get("sinks")),
        cache_dtype=coverage.FLOAT8_CACHES.get(layer.kv_cache_dtype),
    )
    return Formula(spec, model_config.dtype)


def why_unchecked(layer: Any) -> str | None:
    ancestry = " ".join(kind.__name__ for kind in type(layer).__mro__)
    if "MLA" in ancestry:
        return coverage.MLA
    if "Mamba" in ancestry:  # vLLM's base class for every layer with a state.
        is_linear = any(name.endswith("Attention") for name in ancestry.split())
        return coverage.LINEAR_ATTENTION if is_linear else coverage.STATE_SPACE
    if type(layer) is not Attention:
        return f"{type(layer).__name__} is not vLLM's plain causal attention"
    given = getattr(layer, _ARGUMENTS)
    extras = [
        name
        for name, x in given["extra_impl_args"].items()
        if x is not None and name not in _KNOWN_EXTRAS
    ]
    has_odd_cache = layer.kv_cache_dtype not in coverage.KNOWN_CACHES
    reasons = {
        f"its attention type is {layer.attn_type}": layer.attn_type != "decoder",
        "it reads another layer's KV cache": layer.kv_sharing_target_layer_name,
        coverage.BIDIRECTIONAL_IMAGES: getattr(layer, "use_mm_prefix", False),
        "it gives FlexAttention a mask of its own": getattr(layer, "logical_mask_mod", None),
        "its ALiBi uses square roots": given.get("use_alibi_sqrt"),
        "its queries arrive quantised": given.get("query_pre_quantized"),
        f"its KV cache is {layer.kv_cache_dtype}": has_odd_cache,
        f"its back end takes {', '.join(extras)}, which the reference lacks": extras,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class CacheGroup(NamedTuple):
    number: int  # Which of a request's block tables it uses.
    block_size: int


def cache_groups(runner: Any) -> dict[str, CacheGroup]:
    """By layer name."""
    groups: dict[str, CacheGroup] = {}
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        spec = getattr(group, "kv_cache_spec", group)  # Only vLLM 0.26 has one.
        groups |= dict.fromkeys(group.layer_names, CacheGroup(number, spec.block_size))
    return groups
