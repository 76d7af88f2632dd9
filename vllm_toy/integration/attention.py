"""What each of vLLM's attention layers should compute, and whether we can check it."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform

from vllm_toy.integration import coverage
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.requests import RequestState
from vllm_toy.integration.version import vllm_release
from vllm_toy.oracle.attention.layer_options import AttentionOptions
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.reference.quirks import quirks_of

_ARGUMENTS = "_vllm_toy_arguments"
# Arguments for the back end that do not change the formula, or that we follow.
_KNOWN_EXTRAS = ("sinks", "layer_idx", "block_m", "block_n")
# vLLM's own MLA layer and vllm-gaudi's. Other subclasses change the formula.
_LATENT_LAYERS = ("MLAAttention", "HPUMLAAttention")


def _remember(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    bound = inspect.signature(original).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    setattr(layer, _ARGUMENTS, {name: x for name, x in bound.arguments.items() if name != "self"})


def remember_arguments() -> None:
    """Make attention layers keep their constructor's arguments. Call before the model is built.

    A layer hands its scale and the like to the back end, whose copy is under test.
    """
    wrap(Attention, "__init__", _remember, "self", "num_heads", "head_size", "scale")
    wrap(MLAAttention, "__init__", _remember, "self", "num_heads", "scale")


def decoder_layers(vllm_config: Any) -> dict[str, Any]:
    """Every layer that attends or keeps a state in its place, by the name that vLLM gave it."""
    registered = vllm_config.compilation_config.static_forward_context
    return {name: x for name, x in registered.items() if isinstance(x, AttentionLayerBase)}


def is_latent(layer: Any) -> bool:
    """Whether the layer is vLLM's or vllm-gaudi's multi-head latent attention (MLA)."""
    return type(layer).__name__ in _LATENT_LAYERS


class LatentView:
    """Presents an `MLAAttention` as an ordinary layer with one KV head for each head.

    Its "K" is the latent and its "V" the rotary key, each `[tokens, 1, D]`, whatever heads are
    asked for. The checker expands them with the model's own up-projection.
    """

    sliding_window: int | None = None

    def __init__(self, module: Any) -> None:
        self.module = module
        self.layer_name: str = module.layer_name
        self.num_heads: int = module.num_heads
        self.num_kv_heads: int = module.num_heads
        self.rank: int = module.kv_lora_rank
        self.rotary_size: int = module.qk_rope_head_dim
        self.head_size = self.rank + self.rotary_size
        self.head_size_v: int = module.v_head_dim
        self.kv_cache_dtype: str = module.kv_cache_dtype
        self.attn_backend = module.attn_backend
        self.impl = module.impl
        self._q_scale: Tensor = module._q_scale
        self._k_scale: Tensor = module._k_scale
        self._v_scale: Tensor = module._k_scale  # One scale serves the whole entry.

    def copy_up_projection(self, heads: slice) -> Tensor:
        """The model's up-projection: `[heads, K's unrotated channels and then V's, rank]`.

        The copy is on the host. The weights that the back end has absorbed are under test.
        """
        weight = self.module.kv_b_proj.weight
        return to_host(weight.unflatten(0, (self.num_heads, -1))[heads])


@dataclass(frozen=True)
class BackendDesign:
    """How a back end computes more coarsely than its dtype on purpose, if it does."""

    description: str | None  # None for a back end that is as exact as its dtype.
    spec: AttentionSpec  # What each of its checks starts from.


_COARSE = AttentionSpec(layout="NHD", coarse_by_design=True)
_TF32 = AttentionSpec(layout="NHD", dtype="tf32")

_ORDINARY = BackendDesign(None, AttentionSpec(layout="NHD"))
_GAUDI_DECODER = BackendDesign(
    "vllm-gaudi's decoder attention rounds scaled queries, logits and softmax sums to bfloat16 "
    "(VLLM_FP32_SOFTMAX=1 avoids part of that)",
    _COARSE,
)
_GAUDI_ENCODER = BackendDesign(
    "vllm-gaudi's encoder attention asks FusedSDPA for its approximate softmax", _COARSE
)
_TRITON = BackendDesign(
    "Triton's attention multiplies float32 in TF32 (TRITON_F32_DEFAULT=ieee avoids that)", _TF32
)
_TORCH = BackendDesign(
    "torch's attention multiplies float32 in TF32 "
    "(VLLM_FLOAT32_MATMUL_PRECISION=highest avoids that)",
    _TF32,
)


def _on_tensor_cores(backend: str, dtype: torch.dtype) -> BackendDesign:
    has_tf32 = current_platform.is_cuda() and current_platform.has_device_capability(80)
    if dtype != torch.float32 or not has_tf32:
        return _ORDINARY
    is_triton = backend in ("TRITON_ATTN", "TRITON_MLA")
    if is_triton and os.environ.get("TRITON_F32_DEFAULT") != "ieee":
        return _TRITON
    follows_torch = backend in ("FLEX_ATTENTION", "TORCH_SDPA")
    if follows_torch and torch.get_float32_matmul_precision() != "highest":
        return _TORCH
    return _ORDINARY


def design_of_decoder(layer: DecoderAttention, dtype: torch.dtype) -> BackendDesign:
    if type(layer.impl).__name__ in ("HPUAttentionImpl", "HPUMLAImpl"):
        return _GAUDI_DECODER
    return _on_tensor_cores(layer.attn_backend.get_name(), dtype)


def design_of_encoder(kernel: Any) -> BackendDesign:
    """The design of an encoder layer's attention module. `kernel` is None if it has none."""
    if type(kernel).__name__ == "HpuMMEncoderAttention":
        return _GAUDI_ENCODER
    backend = getattr(kernel, "attn_backend", None)
    return _ORDINARY if backend is None else _on_tensor_cores(backend.name, kernel.dtype)


@dataclass(frozen=True)
class LayerFormula:
    """What a layer should compute."""

    spec: AttentionSpec  # For all of this rank's heads, and without any call's positions.
    dtype: torch.dtype
    built: AttentionOptions  # What the engine built the layer with, which may be wrong.
    other_windows: tuple[int | None, ...] = ()  # As right as the spec's.
    has_image_mask: bool = False  # An image's tokens see each other.

    def image_runs(self, request: RequestState) -> list[range] | None:
        """The runs of the request's positions that see each other. None if the layer is causal."""
        if not self.has_image_mask:
            return None
        return [run for place in request.placeholders if place.is_visual for run in place.runs()]


def _has_image_mask(window: int | None, model_config: Any) -> bool:
    # That is Gemma 4's setting, whose layers without a window stay causal.
    scope = getattr(model_config.hf_text_config, "use_bidirectional_attention", None)
    stays_causal = scope == "vision" and window is None
    return model_config.is_mm_prefix_lm and not stays_causal


def knows_image_mask(model_config: Any) -> bool:
    """Whether we know that this family looks ahead within each image, and nowhere else."""
    return quirks_of(model_config.hf_config.model_type).has_known_image_mask


def _per_head(values: Tensor | list[float] | None) -> Tensor | None:
    """The values as `[H]` in float64, on the CPU."""
    return None if values is None else torch.as_tensor(values).detach().cpu().double()


def built_options(layer: Any, model_config: Any) -> AttentionOptions:
    """The scale, window and softcap that the engine gave an `Attention` or an `MLAAttention`."""
    given = getattr(layer, _ARGUMENTS)
    scale = given["scale"]
    if is_latent(layer):
        return AttentionOptions(float(scale))
    if vllm_release() < (0, 35) and model_config.using_transformers_backend():
        # There, the model states its scale only by writing it to the back end, from warm-up on.
        scale = layer.impl.scale
    return AttentionOptions(float(scale), layer.sliding_window, given["logits_soft_cap"] or None)


def formula(
    layer: Any, model_config: Any, design: BackendDesign, right: Sequence[AttentionOptions]
) -> LayerFormula:
    """What an `Attention` or an `MLAAttention` should compute.

    `right` are the options that count as correct. They differ only in their windows.
    """
    given = getattr(layer, _ARGUMENTS)
    options, *others = right
    spec = dataclasses.replace(
        design.spec,
        is_causal=True,
        alibi_slopes=_per_head(given.get("alibi_slopes")),
        sinks=_per_head(given["extra_impl_args"].get("sinks")),
        cache_dtype=coverage.FLOAT8_CACHES.get(layer.kv_cache_dtype),
    )
    return LayerFormula(
        options.applied_to(spec),
        model_config.dtype,
        built=built_options(layer, model_config),
        other_windows=tuple(other.window for other in others),
        has_image_mask=not is_latent(layer) and _has_image_mask(options.window, model_config),
    )


def why_latent_unchecked(layer: Any, config: Any) -> str | None:
    """Why a layer that `is_latent` cannot be checked, if so."""
    given = getattr(layer, _ARGUMENTS)
    weight = getattr(layer.kv_b_proj, "weight", None)
    rows = layer.num_heads * (layer.qk_nope_head_dim + layer.v_head_dim)
    is_plain = (
        weight is not None
        and weight.dtype == config.model_config.dtype
        and weight.shape == (rows, layer.kv_lora_rank)
    )
    reasons = {
        coverage.SPARSE_MLA: given["use_sparse"],
        "its up-projection (kv_b_proj) is quantised or repacked": not is_plain,
        "LoRA may change its up-projection (kv_b_proj)": config.lora_config,
        "it is MLA with a window": given.get("sliding_window"),
        "it is MLA that is not causal": given.get("non_causal_multi_token_decode"),
        "it reads another layer's KV cache": given.get("kv_sharing_target_layer_name"),
    }
    return coverage.first_reason(reasons) or _why_backend_unchecked(layer, ())


def why_unchecked(layer: Any) -> str | None:
    """Why any other layer cannot be checked, if so."""
    ancestry = " ".join(kind.__name__ for kind in type(layer).__mro__)
    if "MLA" in ancestry:
        return f"{type(layer).__name__} is a model's own kind of MLA"
    if "Mamba" in ancestry:  # vLLM's base class for every layer with a state.
        is_linear = any(name.endswith("Attention") for name in ancestry.split())
        return coverage.LINEAR_ATTENTION if is_linear else coverage.STATE_SPACE
    if type(layer) is not Attention:
        return f"{type(layer).__name__} is not vLLM's plain causal attention"
    given = getattr(layer, _ARGUMENTS)
    reasons = {
        f"its attention type is {layer.attn_type}": layer.attn_type != "decoder",
        "it reads another layer's KV cache": layer.kv_sharing_target_layer_name,
        "fast prefill hands its queries to another layer's kernel": is_kv_only(layer),
        "it gives FlexAttention a mask of its own": getattr(layer, "logical_mask_mod", None),
        "its ALiBi uses square roots": given.get("use_alibi_sqrt"),
        "its queries arrive quantised": given.get("query_pre_quantized"),
    }
    return coverage.first_reason(reasons) or _why_backend_unchecked(layer, _KNOWN_EXTRAS)


def is_kv_only(layer: Any) -> bool:
    """Whether this attention layer only caches most tokens, and borrows another's kernel.

    Under fast prefill, Gemma 4's last layer with a cache of its own does so, from vLLM 0.36 on.
    """
    forward: Any = getattr(getattr(layer, "impl", None), "forward", None)
    bound = getattr(inspect.unwrap(forward), "func", None)  # Our taps may have wrapped it.
    return getattr(bound, "__name__", None) == "_forward_with_kv_reader"


def _why_backend_unchecked(layer: Any, known_extras: Sequence[str]) -> str | None:
    """Why the layer's cache format, or an extra argument of its back end, rules checks out."""
    if layer.kv_cache_dtype not in coverage.KNOWN_CACHES:
        return f"its KV cache is {layer.kv_cache_dtype}"
    given = getattr(layer, _ARGUMENTS)["extra_impl_args"]
    extras = [name for name, x in given.items() if x is not None and name not in known_extras]
    return f"its back end takes {', '.join(extras)}, which the reference lacks" if extras else None


class CacheGroup(NamedTuple):
    number: int  # Which of a request's block tables it uses.
    block_size: int


def cache_groups(runner: Any) -> dict[str, CacheGroup]:
    """Each layer's KV cache group, by the layer's name."""
    groups: dict[str, CacheGroup] = {}
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        spec = getattr(group, "kv_cache_spec", group)  # Only vLLM 0.26 has one.
        groups |= dict.fromkeys(group.layer_names, CacheGroup(number, spec.block_size))
    return groups


def kv_head_copies(vllm_config: Any) -> int:
    """How many neighbouring ranks hold the same KV head, where there are fewer heads than ranks."""
    num_ranks = vllm_config.parallel_config.tensor_parallel_size
    return max(1, num_ranks // vllm_config.model_config.get_total_num_kv_heads())
