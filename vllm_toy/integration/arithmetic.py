"""Back ends that compute more coarsely than their dtype, by design."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.oracle.attention.spec import AttentionSpec


@dataclass(frozen=True)
class BackendDesign:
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
    """`kernel` is a vision layer's attention module, or None if it has no such child."""
    if type(kernel).__name__ == "HpuMMEncoderAttention":
        return _GAUDI_ENCODER
    backend = getattr(kernel, "attn_backend", None)
    return _ORDINARY if backend is None else _on_tensor_cores(backend.name, kernel.dtype)
