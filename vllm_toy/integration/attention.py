"""What a model asked of each of vLLM's decoder attention layers, and whether we can check it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from vllm_toy.integration import coverage
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.version import vllm_release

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


@dataclass(frozen=True)
class Formula:
    """Keywords for `check_attention`."""

    spec: dict[str, Any]
    per_head: dict[str, Tensor]  # Each [H], on the CPU.
    dtype: torch.dtype
    cache_dtype: str | None  # If quantised.


def formula(layer: Any, model_config: Any, by_design: dict[str, Any]) -> Formula:
    """`by_design` holds the keywords that allow for the back end's arithmetic."""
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
        {name: x for name, x in spec.items() if x is not None} | by_design,
        {
            name: torch.as_tensor(x).detach().cpu().double()
            for name, x in per_head.items()
            if x is not None
        },
        model_config.dtype,
        coverage.FLOAT8_CACHES.get(layer.kv_cache_dtype),
    )


def why_unchecked(layer: Any) -> str | None:
    ancestry = " ".join(kind.__name__ for kind in type(layer).__mro__)
    if "MLA" in ancestry:
        return coverage.MLA
    if "Mamba" in ancestry:
        return coverage.STATE_SPACE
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
        coverage.BIDIRECTIONAL_IMAGES: getattr(layer, "use_mm_prefix", False),
        "it gives FlexAttention a mask of its own": getattr(layer, "logical_mask_mod", None),
        "its ALiBi uses square roots": given.get("use_alibi_sqrt"),
        "its queries arrive quantised": given.get("query_pre_quantized"),
        f"its KV cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype
        not in coverage.KNOWN_CACHES,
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
