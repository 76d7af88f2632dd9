"""RMSNorm as one call into torch. In decode, eight small ops cost more than the arithmetic."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_toy.compat.patching import require


def _normalise(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if x.dtype != norm.weight.dtype or (residual is not None and residual.dtype != x.dtype):
        return norm.forward_native(x, residual)
    total = x if residual is None else x + residual
    result = F.rms_norm(total, norm.weight.shape, norm.weight, norm.variance_epsilon)
    return result if residual is None else (result, total)


def fuse_norms(model: nn.Module) -> None:
    norms: list[Any] = [m for m in model.modules() if isinstance(m, RMSNorm)]
    for norm in norms:
        require(norm, "_forward_method", "variance_size_override", "has_weight")
        is_plain = getattr(norm._forward_method, "__func__", None) in (
            RMSNorm.forward_native,
            RMSNorm.forward_oot,
        )
        is_plain &= type(norm).forward_native is RMSNorm.forward_native
        if is_plain and norm.has_weight and norm.variance_size_override is None:
            norm._forward_method = functools.partial(_normalise, norm)
