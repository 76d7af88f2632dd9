"""Runs one case through the ops. Each route returns a function that computes its intermediates."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.compare.suite.cases import THETA, ParityCase
from vllm_toy.models.layers import Attention, Images, Kernel
from vllm_toy.ops.buckets import bucket_for
from vllm_toy.ops.interface import backend_for

Computation = Callable[[], dict[str, Tensor]]


class _Linear(nn.Module):
    """Returns a pair, as vLLM's linear layers do."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight), None


def _named(
    qkv: tuple[Tensor, ...], query: Tensor, key: Tensor, output: Tensor
) -> dict[str, Tensor]:
    return {
        "query_before_rope": qkv[0],
        "key_before_rope": qkv[1],
        "value": qkv[2],
        "query": query,
        "key": key,
        "output": output,
    }


def _layer(
    case: ParityCase, x: Tensor, gains: Tensor, cos_sin: Tensor, images: Images
) -> Computation:
    width, seen = x.shape[-1], dict[str, Any]()
    layer = Attention()
    layer.qkv_proj = _Linear(
        (case.random("qkv", 3, width, width) * gains * width**-0.5).flatten(0, 1).to(x)
    )
    layer.o_proj = _Linear((case.random("o", width, width) * width**-0.5).to(x))
    layer.attn, layer.interleaved = Kernel(), case.interleaved
    layer.n_heads, layer.head_dim = case.num_heads, case.head_size
    layer.qkv_proj.register_forward_hook(lambda module, args, output: seen.update(qkv=output[0]))
    layer.attn.register_forward_hook(
        lambda module, args, output: seen.update(kernel=(*args[:2], output))
    )

    def compute() -> dict[str, Tensor]:
        layer(x[None], cos_sin, images)
        return _named(
            seen["qkv"].view(-1, 3, case.num_heads, case.head_size).unbind(1), *seen["kernel"]
        )

    return compute


def prepare(case: ParityCase, device: torch.device) -> Computation:
    """Results are `[N, H, D]`, followed by any rows of padding."""
    count, shape = sum(case.seq_lens), (case.num_heads, case.head_size)
    cos_sin = torch.cat(
        [
            ops.precompute_freqs_real_2d(case.head_size, *grid, THETA).flatten(0, 1)
            for grid in case.grids
        ]
    )
    images: Images = case.seq_lens
    size = count
    if case.route in ("tower", "layer") and backend_for(device).STATIC_SHAPES:
        size = bucket_for(count)
        images = (torch.arange(size) < count).to(device)

    def place(x: Tensor, dtype: torch.dtype) -> Tensor:
        # Padding is not zero, so that a kernel which attends to it is seen.
        return torch.cat([x, x.new_ones(size - count, *x.shape[1:])]).to(dtype).to(device)

    cos_sin = place(cos_sin, torch.float32)
    gains = torch.tensor([case.logit_std**0.5, case.logit_std**0.5, 1.0])[:, None, None]
    if case.route == "layer":
        x = place(case.random("x", count, shape[0] * shape[1]), case.dtype)
        return _layer(case, x, gains, cos_sin, images)
    qkv = place(case.random("qkv", count, 3, *shape) * gains, case.dtype).unbind(1)
    qkv = tuple(x.contiguous() for x in qkv) if case.route == "ops" else qkv
    kernel = Kernel()

    def compute() -> dict[str, Tensor]:
        query, key = ops.apply_rotary_emb_vit(qkv[0], qkv[1], cos_sin, case.interleaved)
        return _named(qkv, query, key, kernel(query, key, qkv[2], images))

    return compute
