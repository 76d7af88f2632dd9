"""Qwen's linear attention (Gated DeltaNet) in torch, behind vLLM's layer and its paged states."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

_NORM_EPSILON = 1e-6


def convolve(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
    """A causal convolution of each channel of `x`, `[tokens, C]`, and then SiLU.

    `weight` is `[C, width]`. `history`, `[width - 1, C]`, holds the inputs before `x`, and is
    advanced past it.
    """
    inputs = torch.cat([history.to(x.dtype), x])
    history.copy_(inputs[len(x) :])
    windows = inputs.float().unfold(0, weight.shape[1], 1)  # [tokens, C, width]
    return F.silu((windows * weight.float()).sum(-1)).to(x.dtype)


def _unit_heads(x: Tensor, num_heads: int) -> Tensor:
    x = x.float()
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON)
    return x.repeat_interleave(num_heads // x.shape[1], dim=1)


def recur(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """The gated delta rule, a token at a time in float32. Returns `[tokens, H, Dv]`.

    `query` and `key` are `[tokens, key_heads, Dk]`, `value` is `[tokens, H, Dv]`, and `decay` and
    `beta` are `[tokens, H]`. `state`, `[H, Dv, Dk]`, is advanced past these tokens.
    """
    num_heads, _, key_size = state.shape
    query = _unit_heads(query, num_heads) * key_size**-0.5
    key = _unit_heads(key, num_heads)
    memory = state.float()
    output = torch.empty_like(value)
    for token in range(len(value)):
        memory = memory * decay[token, :, None, None]
        recalled = memory @ key[token, :, :, None]
        correction = (value[token, :, :, None] - recalled) * beta[token, :, None, None]
        memory = memory + correction * key[token, :, None, :]
        output[token] = (memory @ query[token, :, :, None]).squeeze(-1)
    state.copy_(memory)
    return output


@dataclass(frozen=True)
class RecurrentSegment:
    """One request's part of a step."""

    tokens: slice
    block: int  # The cache block that holds its states.
    is_first: bool  # At a request's first step, the block still holds another's states.


@dataclass
class RecurrentMetadata:
    segments: list[RecurrentSegment]


class RecurrentMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        common = common_attn_metadata
        segments = []
        for request, (start, end) in enumerate(itertools.pairwise(common.query_start_loc.tolist())):
            length = int(common.seq_lens[request])
            # The runner has moved the states to the block of the step's last token.
            column = (length - 1) // self.kv_cache_spec.block_size
            block = int(common.block_table_tensor[request, column])
            segments.append(
                RecurrentSegment(slice(start, end), block, is_first=length == end - start)
            )
        return RecurrentMetadata(segments)


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[RecurrentMetadataBuilder]:
        return RecurrentMetadataBuilder


class HostGatedDeltaNet(QwenGatedDeltaNetAttention):
    def get_attn_backend(self) -> type[RecurrentBackend]:
        return RecurrentBackend

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """Advance each request's states, and write `core_attn_out`, `[tokens, H, Dv]`.

        `mixed_qkv` is `[tokens, C]`, and `b` and `a` are `[tokens, H]`.
        """
        metadata = get_forward_context().attn_metadata
        if metadata is None:  # A warm-up run, before the cache exists.
            core_attn_out.zero_()
            return
        histories, states = self.kv_cache
        if is_conv_state_dim_first():
            histories = histories.mT
        rate = self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias.float())
        decay = torch.exp(-rate)
        beta = b.float().sigmoid() * self.beta_scale
        for segment in metadata[self.prefix].segments:
            tokens = segment.tokens
            history = histories[segment.block]
            state = states[segment.block]
            if segment.is_first:
                history.zero_()
                state.zero_()
            convolved = convolve(mixed_qkv[tokens], self.conv1d.weight[:, 0], history)
            query, key, value = (x[0] for x in self.rearrange_mixed_qkv(convolved))
            core_attn_out[tokens] = recur(query, key, value, decay[tokens], beta[tokens], state)


@functools.cache  # vLLM accepts each replacement once.
def register() -> None:
    """Put our layer in the place of vLLM's."""
    QwenGatedDeltaNetAttention.register_oot(HostGatedDeltaNet)
