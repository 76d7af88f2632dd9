"""Speeds up a loaded model's linear layers, norms and patch embeddings on the CPU, in place."""

import functools
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_toy.integration.patching import require
from vllm_toy.ops import native
from vllm_toy.ops.cpu import compute_dtype

_TYPICAL_ROWS = 8


class _Packed:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.packed_weight
        bias = None if bias is None else bias.to(weight.dtype)
        rows = x.to(weight.dtype)
        result = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return result.to(x.dtype)


class PackedLinearMethod(_Packed, UnquantizedLinearMethod):
    pass


class PackedHeadMethod(_Packed, UnquantizedEmbeddingMethod):
    pass


def can_pack_weights() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def pack_weights(model: nn.Module) -> None:
    """Put linear layers on oneDNN, with their weights laid out once for its kernels.

    Torch's default repacks the weights in every call, which is most of a decode step.
    """
    layers: list[Any] = [
        m for m in model.modules() if not getattr(m, "_cpu_skip_gemm_dispatch", False)
    ]
    for layer in layers:
        method = type(getattr(layer, "quant_method", None))
        is_head = isinstance(layer, ParallelLMHead) and method is UnquantizedEmbeddingMethod
        is_plain = is_head or method is UnquantizedLinearMethod
        if not is_plain or layer.weight.ndim != 2 or layer.weight.is_meta:
            continue
        # A CPU without 16-bit arithmetic is far faster in float32 than emulating it.
        weight = layer.weight.detach().to(compute_dtype(layer.weight.dtype))
        layer.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        layer.quant_method = PackedHeadMethod() if is_head else PackedLinearMethod()
        if not is_head:  # A head's weight may be the embedding table too.
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


def _fused_rms_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    weight = norm.weight.data
    fits = x.dtype == weight.dtype and x.shape[-1:] == weight.shape
    if not fits or (residual is not None and residual.dtype != x.dtype):
        return norm.forward_native(x, residual)
    total = x if residual is None else x + residual
    if native.accepts(total, weight):
        result = native.rms_norm(total, weight, norm.variance_epsilon)
    else:
        result = F.rms_norm(total, weight.shape, weight, norm.variance_epsilon)
    return result if residual is None else (result, total)


def fuse_norms(model: nn.Module) -> None:
    """Make each plain RMSNorm one call. In decode, eight small ops cost more than the sums."""
    norms: list[Any] = [m for m in model.modules() if isinstance(m, RMSNorm)]
    for norm in norms:
        require(norm, "_forward_method", "variance_size_override", "has_weight")
        forward = getattr(norm._forward_method, "__func__", None)
        is_plain = forward in (RMSNorm.forward_native, RMSNorm.forward_oot)
        is_plain &= type(norm).forward_native is RMSNorm.forward_native
        if is_plain and norm.has_weight and norm.variance_size_override is None:
            norm._forward_method = functools.partial(_fused_rms_norm, norm)


def _in_float32(layer: Any, x: Tensor) -> Tensor:
    convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
    bias = None if layer.bias is None else layer.bias.float()
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return convolve(x.float(), layer.weight.float(), bias, *geometry).to(x.dtype)


def widen_convolutions(model: nn.Module) -> None:
    """Run patch embeddings in float32, if the CPU would have to emulate the model's dtype."""
    layers: list[Any] = [m for m in model.modules() if type(m) in (Conv2dLayer, Conv3dLayer)]
    for layer in layers:
        if compute_dtype(layer.weight.dtype) != layer.weight.dtype:
            require(layer, "_forward_method")
            layer._forward_method = functools.partial(_in_float32, layer)
