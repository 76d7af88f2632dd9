"""Linear layers on oneDNN, with weights laid out once for its kernels.

Torch's default repacks the weights in every call, which is most of a decode step.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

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


def is_supported() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def pack_weights(model: nn.Module) -> None:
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
