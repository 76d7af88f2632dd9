"""Runs one case through the ops. Each route returns a function that computes its intermediates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.compare.parity_cases import THETA, ParityCase
from vllm_toy.models.layers import Attention, Images, Kernel
from vllm_toy.ops.buckets import bucket_for
from vllm_toy.ops.interface import backend_for


class Intermediates(NamedTuple):
    """Each is `[N, H, D]`, followed by any rows of padding."""

    query_before_rope: Tensor
    key_before_rope: Tensor
    value: Tensor
    query: Tensor
    key: Tensor
    output: Tensor


Computation = Callable[[], Intermediates]


@dataclass(frozen=True)
class _Placement:
    """Where a case's rows go, and how many rows of padding follow them."""

    device: torch.device
    num_padding: int
    images: Images

    @classmethod
    def of(cls, case: ParityCase, device: torch.device) -> "_Placement":
        is_padded = case.route in ("tower", "layer") and backend_for(device).STATIC_SHAPES
        if not is_padded:
            return cls(device, num_padding=0, images=case.seq_lens)
        size = bucket_for(case.num_patches)
        is_real = torch.arange(size) < case.num_patches
        return cls(device, num_padding=size - case.num_patches, images=is_real.to(device))

    def place(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # Padding is not zero, so that a kernel which attends to it is seen.
        padding = x.new_ones(self.num_padding, *x.shape[1:])
        return torch.cat([x, padding]).to(dtype).to(self.device)


class _Linear(nn.Module):
    """Returns a pair, as vLLM's linear layers do, and remembers its last result."""

    result: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        self.result = F.linear(x, self.weight)
        return self.result, None


class _WatchedKernel(Kernel):
    """Remembers its last call."""

    query: Tensor
    key: Tensor
    output: Tensor

    def forward(self, query: Tensor, key: Tensor, value: Tensor, images: Images) -> Tensor:
        self.query = query
        self.key = key
        self.output = super().forward(query, key, value, images)
        return self.output


def _rope_table(case: ParityCase) -> Tensor:
    """`[N, D]`"""
    tables = [ops.precompute_freqs_real_2d(case.head_size, *grid, THETA) for grid in case.grids]
    return torch.cat([table.flatten(0, 1) for table in tables])


def _gains(case: ParityCase) -> Tensor:
    """`[3, 1, 1]`: the factors for Q, K and V that give the logits their spread."""
    gain = case.logit_std**0.5
    return torch.tensor([gain, gain, 1.0])[:, None, None]


def _through_a_layer(case: ParityCase, placement: _Placement, cos_sin: Tensor) -> Computation:
    width = case.num_heads * case.head_size
    x = placement.place(case.random("x", case.num_patches, width), case.dtype)
    qkv_weight = case.random("qkv", 3, width, width) * _gains(case) * width**-0.5
    output_weight = case.random("o", width, width) * width**-0.5
    qkv_proj = _Linear(qkv_weight.flatten(0, 1).to(x))
    kernel = _WatchedKernel()

    layer = Attention()
    layer.qkv_proj = qkv_proj
    layer.o_proj = _Linear(output_weight.to(x))
    layer.attn = kernel
    layer.interleaved = case.interleaved
    layer.n_heads = case.num_heads
    layer.head_dim = case.head_size

    def compute() -> Intermediates:
        layer(x[None], cos_sin, placement.images)
        qkv = qkv_proj.result.view(-1, 3, case.num_heads, case.head_size)
        query, key, value = qkv.unbind(1)
        return Intermediates(query, key, value, kernel.query, kernel.key, kernel.output)

    return compute


def _through_the_ops(case: ParityCase, placement: _Placement, cos_sin: Tensor) -> Computation:
    qkv = case.random("qkv", case.num_patches, 3, case.num_heads, case.head_size) * _gains(case)
    query, key, value = placement.place(qkv, case.dtype).unbind(1)
    if case.route == "ops":
        query, key, value = (x.contiguous() for x in (query, key, value))
    kernel = Kernel()

    def compute() -> Intermediates:
        rotated_query, rotated_key = ops.apply_rotary_emb_vit(query, key, cos_sin, case.interleaved)
        output = kernel(rotated_query, rotated_key, value, placement.images)
        return Intermediates(query, key, value, rotated_query, rotated_key, output)

    return compute


def prepare(case: ParityCase, device: torch.device) -> Computation:
    placement = _Placement.of(case, device)
    cos_sin = placement.place(_rope_table(case), torch.float32)
    route = _through_a_layer if case.route == "layer" else _through_the_ops
    return route(case, placement, cos_sin)
