"""Kernels that played no part in setting thresholds. They are called like those of `kernels`."""

import math
from typing import Any

import torch
from torch import Tensor

from scripts.benchmarks.verdicts.kernels import Inputs, Kernel

_LOG2_E = 1 / math.log(2)


def _capped_and_masked(x: Inputs, scores: Tensor) -> Tensor:
    if x.softcap:
        scores = (scores / x.softcap).tanh() * x.softcap
    return scores + x.bias.to(scores.dtype)


def base_two(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Float32 logits and `exp2`; the rounded weights are also those that it normalises by."""
    x = Inputs.of(query, key, value, spec)
    logits = x.logits(torch.float32) * _LOG2_E
    top = logits.amax(dim=-1, keepdim=True)
    weights = (logits - top).exp2().to(query.dtype).float()
    total = weights.sum(dim=-1, keepdim=True)
    if x.sinks is not None:
        total += (x.sinks * _LOG2_E - top).exp2()
    return (weights @ x.value.float() / total).to(query.dtype)


def upcast(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Float32 logits and softmax, then normalised weights in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    return x.softmax(x.logits(torch.float32)).to(query.dtype) @ x.value


def root_scaled(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Q and K each take the root of the scale, in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    root = math.sqrt(x.scale)
    scores = (query * root) @ (x.key * root).mT
    return x.softmax(_capped_and_masked(x, scores)) @ x.value


def folded(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """The scale and log2(e) are folded into Q in the inputs' dtype; the rest is float32."""
    x = Inputs.of(query, key, value, spec)
    scores = (query * (x.scale * _LOG2_E)).float() @ x.key.float().mT / _LOG2_E
    return x.softmax(_capped_and_masked(x, scores)).to(query.dtype) @ x.value


def rounded_parts(query: Tensor, key: Tensor, value: Tensor, **spec: Any) -> Tensor:
    """Three ranges of keys, whose outputs and log-sum-exps are stored in the inputs' dtype."""
    x = Inputs.of(query, key, value, spec)
    parts = zip(x.logits(torch.float32).chunk(3, dim=-1), x.value.chunk(3, dim=-2), strict=True)
    outputs = []
    log_sums = []
    for logits, values in parts:
        outputs.append(logits.softmax(dim=-1).nan_to_num(0).to(query.dtype) @ values)
        log_sums.append(logits.logsumexp(dim=-1).to(query.dtype))
    shares = x.softmax(torch.stack(log_sums, dim=-1).float())
    return (torch.stack(outputs, dim=-1) * shares[..., None, :]).sum(dim=-1).to(query.dtype)


FINE: dict[str, Kernel] = {"base_two": base_two, "upcast": upcast}
COARSE: dict[str, Kernel] = {
    "root_scaled": root_scaled,
    "folded": folded,
    "rounded_parts": rounded_parts,
}
