"""The parts of vLLM's objects that we read, and the guard that every hook runs inside."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

# Makes a hook safe to call while serving: it runs in real steps only, and never raises.
Guard = Callable[[Callable[..., Any]], Callable[..., None]]


class DecoderAttention(Protocol):
    """vLLM's `Attention`. Head counts are this rank's."""

    layer_name: str
    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    sliding_window: int | None
    kv_cache_dtype: str
    attn_backend: Any
    impl: Any  # The back end's object, whose `forward` runs the kernel.
    _q_scale: Tensor
    _k_scale: Tensor
    _v_scale: Tensor


class LatentLayer(DecoderAttention, Protocol):
    """vLLM's `MLAAttention`, as `attention.LatentView` presents it."""

    rank: int  # Of the latent.


class EncoderAttention(Protocol):
    """vLLM's `MMEncoderAttention`."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    register_forward_pre_hook: Callable[..., object]
    register_forward_hook: Callable[..., object]


class Worker(Protocol):
    """vLLM's worker, in the process that holds one rank of the model."""

    rank: int
    vllm_config: Any
    model_runner: Any

    def get_model(self) -> torch.nn.Module: ...
