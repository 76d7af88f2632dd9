"""Sound attention kernels, written apart from the oracle.

Each takes `[B, H, L, D]` tensors and the keywords of `check_attention`.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

Kernel = Callable[..., Tensor]


def dense_bias(num_rows: int, num_keys: int, spec: dict[str, Any]) -> Tensor:
    """Every mask and bias of `spec` as one additive float64 `[B or 1, H or 1, L, S]`."""
    ahead = torch.arange(num_keys) - torch.arange(num_rows)[:, None] - spec.get("query_offset", 0)
    bias = torch.zeros(1, 1, num_rows, num_keys, dtype=torch.float64)
    if spec.get("is_causal"):
        bias.masked_fill_(ahead > 0, -math.inf)
    if spec.get("window"):
        bias.masked_fill_(ahead.abs() >= spec["window"], -math.inf)
    if spec.get("seq_lens"):
        bias += torch.block_diag(*(torch.ones(n, n) for n in spec["seq_lens"])).log()
    indices = spec.get("key_indices")
    if indices is not None:
        bias += F.one_hot(indices + 1, num_keys + 1).sum(dim=-2)[..., 1:].double().log()
    slopes = spec.get("alibi_slopes")
    if slopes is not None:
        bias = bias - slopes.double()[:, None, None] * ahead.abs()
    mask = spec.get("attn_mask")
    if mask is not None:
        bias = bias + (mask.double().log() if mask.dtype == torch.bool else mask.double())
    return bias


@dataclass
class Inputs:
    """One call, with keys and values repeated for each query head."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [B, H, L, 1]

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, spec: dict[str, Any]) -> "Inputs":
        num_heads = query.shape[1]
        heads = spec.get("kv_heads", torch.arange(num_heads) // (num_heads // key.shape[1]))
        sinks = spec.get("sinks")
        return cls(
            query,
            key[:, heads],
            value[:, heads],
            dense_bias(query.shape[2], key.shape[2], spec),
            spec.get("scale", query.shape[3] ** -0.5),
            spec.get("softcap"),
            None if sinks is None else sinks[:, None, None].expand(*query.shape[:3], 1),
        )

    def logits(self, dtype: torch.dtype, keys: slice = slice(None)) -> Tensor:
        logits = self.query.to(dtype) @ self.key[:, :, keys].to(dtype).mT * self.scale
        if self.softcap:
            logits = (logits / self.softcap).tanh() * self.softcap
        return logits + self.bias[..., keys].to(dtype)

    def softmax(self, logits: Tensor) -> Tensor:
        if self.sinks is None:
            return logits.softmax(dim=-1)
        return torch.cat([logits, self.sinks.to(logits.dtype)], dim=-1).softmax(dim=-1)[..., :-1]


def exact(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """The formula, in float64."""
    x = Inputs.of(query, key, value, spec)
    return (x.softmax(x.logits(torch.float64)) @ x.value.double()).nan_to_num(0)


def eager(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Plain attention in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    return x.softmax(x.logits(query.dtype)) @ x.value


def _sdpa(backend: SDPBackend) -> Kernel:
    def kernel(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
        x = Inputs.of(query, key, value, spec)
        # The flash kernel wants one head size.
        size = max(query.shape[3], value.shape[3])
        padded = [F.pad(t, (0, size - t.shape[3])) for t in (query, x.key, x.value)]
        with sdpa_kernel(backend):
            output = F.scaled_dot_product_attention(*padded, x.bias.float(), scale=x.scale)
        return output[..., : value.shape[3]]

    return kernel


def flex(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """FlexAttention, uncompiled."""
    x = Inputs.of(query, key, value, spec)
    bias = x.bias.to(torch.promote_types(query.dtype, torch.float32)).expand(*query.shape[:3], -1)

    def modify(score: Tensor, *index: Tensor) -> Tensor:
        return ((score / x.softcap).tanh() * x.softcap if x.softcap else score) + bias[index]

    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        return flex_attention(query, x.key, x.value, modify, scale=x.scale)


class _Partial(NamedTuple):
    """Float32 attention over some of the keys."""

    output: Tensor  # [B, H, L, Dv]
    log_sum: Tensor  # [B, H, L, 1]


def _online(x: Inputs, keys: range, tile: int, state: torch.dtype = torch.float32) -> _Partial:
    """The running sum and output are rounded to `state` after every tile."""
    top = torch.full((*x.query.shape[:3], 1), -1e30)
    total = torch.zeros_like(top)
    output = torch.zeros(*top.shape[:3], x.value.shape[3])
    for start in keys[::tile]:
        part = slice(start, min(start + tile, keys.stop))
        logits = x.logits(torch.float32, part)
        previous_top = top
        top = top.maximum(logits.amax(dim=-1, keepdim=True))
        decay = (previous_top - top).exp()
        weights = (logits - top).exp()
        weighted_values = weights.to(x.value.dtype).float() @ x.value[:, :, part].float()
        total = (total * decay + weights.sum(dim=-1, keepdim=True)).to(state).float()
        output = (output * decay + weighted_values).to(state).float()
    return _Partial((output / total).nan_to_num(0), top + total.log())


def _merge(x: Inputs, parts: list[_Partial]) -> Tensor:
    outputs = torch.stack([part.output for part in parts], dim=-1)
    log_sums = torch.cat([part.log_sum for part in parts], dim=-1)
    shares = x.softmax(log_sums).nan_to_num(0)  # A row that sees no key gets zeros.
    return (outputs * shares[..., None, :]).sum(dim=-1)


def tiled(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Online softmax as in FlashAttention: float32 logits, then rounded weights."""
    x = Inputs.of(query, key, value, spec)
    return _merge(x, [_online(x, range(key.shape[2]), 64)]).to(query.dtype)


def split_kv(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Four ranges of keys, merged by their log-sums, as in flash decoding."""
    x = Inputs.of(query, key, value, spec)
    keys = range(key.shape[2])
    size = math.ceil(len(keys) / 4)
    parts = [_online(x, keys[start : start + size], 128) for start in keys[::size]]
    return _merge(x, parts).to(query.dtype)


def rounded_statistics(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Online softmax whose running sum and output are kept in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    part = _online(x, range(key.shape[2]), 128, state=query.dtype)
    return _merge(x, [part]).to(query.dtype)


def two_pass(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Float32 logits, normalised by a log-sum-exp that was stored in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    logits = x.logits(torch.float32)
    log_sum = logits.logsumexp(dim=-1, keepdim=True)
    if x.sinks is not None:
        log_sum = log_sum.logaddexp(x.sinks)
    return (logits - log_sum.to(query.dtype)).exp().to(query.dtype) @ x.value


def _truncate(x: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = x.to(dtype)
    return nearest.where(nearest.abs() <= x.abs(), nearest.nextafter(torch.zeros_like(nearest)))


def truncating(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Float32 logits, with the weights and the output rounded towards zero."""
    x = Inputs.of(query, key, value, spec)
    weights = _truncate(x.softmax(x.logits(torch.float32)), query.dtype)
    return _truncate(weights.float() @ x.value.float(), query.dtype)


# These keep logits and statistics in float32, and must get `rounding`.
FINE: dict[str, Kernel] = {
    "sdpa_flash": _sdpa(SDPBackend.FLASH_ATTENTION),
    "sdpa_math": _sdpa(SDPBackend.MATH),
    "tiled": tiled,
    "split_kv": split_kv,
}
# These may get `precision_loss`.
COARSE: dict[str, Kernel] = {
    "eager": eager,
    "flex": flex,
    "rounded_statistics": rounded_statistics,
    "truncating": truncating,
}
SOUND = FINE | COARSE


def supports(name: str, spec: dict[str, Any]) -> bool:
    if name.startswith("sdpa"):
        return spec.get("softcap") is None and spec.get("sinks") is None
    return name != "flex" or spec.get("sinks") is None
