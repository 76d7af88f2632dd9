"""Gated DeltaNet's two stateful steps in torch, for the new tokens of one request."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
