"""RMSNorm as one call. In decode, eight small ops cost more than the arithmetic."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_toy.integration.patching import require
from vllm_toy.ops import native


def _normalise(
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
    norms: list[Any] = [m for m in model.modules() if isinstance(m, RMSNorm)]
    for norm in norms:
        require(norm, "_forward_method", "variance_size_override", "has_weight")
        forward = getattr(norm._forward_method, "__func__", None)
        is_plain = forward in (RMSNorm.forward_native, RMSNorm.forward_oot)
        is_plain &= type(norm).forward_native is RMSNorm.forward_native
        if is_plain and norm.has_weight and norm.variance_size_override is None:
            norm._forward_method = functools.partial(_normalise, norm)
