"""Recognises attention in a stream of ops: one SDPA call, or matmul, softmax and matmul.

Each tensor on the way from Q times K to the output is tagged with the formula so far.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.workbench import formula
from vllm_toy.workbench.formula import AtenCall, Logits
from vllm_toy.workbench.graph import Node

_MATMULS = ("matmul", "bmm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_SDPA_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@dataclass(frozen=True)
class Operands:
    """What an attention call got and gave, each `[B, H, L, D]`, and the formula between them."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    makers: dict[str, Node]  # Of "query", "key" and "value".
    spec: AttentionSpec

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"query": self.query, "key": self.key, "value": self.value, "output": self.output}


class FoundCall(NamedTuple):
    node: Node  # The op that made its output.
    operands: Operands | None  # None for an unknown formula.


@dataclass(frozen=True)
class _Weights:
    """The result of a softmax over the last axis."""

    logits: Logits | None  # None for an unknown formula.


_Tag = Logits | _Weights


def _as_bhld(x: Tensor, leading: torch.Size | None = None) -> Tensor:
    """`leading` are the batch and head axes that `x` has, broadcasts to or has merged."""
    if leading is None:
        leading = x.shape[:-2]
    matrix = x.shape[-2:]
    if x.ndim != len(leading) + 2 and x.shape[:-2].numel() == leading.numel():
        x = x.reshape(*leading, *matrix)
    num_heads = leading[-1] if leading else 1
    return x.expand(*leading, *matrix).reshape(-1, num_heads, *matrix)


def _fused_operands(call: AtenCall) -> Operands:
    given = {**dict(zip(_SDPA_POSITIONAL, call.args, strict=False)), **call.kwargs}
    spec = AttentionSpec(
        attn_mask=given.get("attn_mask"),
        is_causal=given.get("is_causal", False),
        scale=given.get("scale"),
    )
    return Operands(
        query=_as_bhld(given["query"]),
        key=_as_bhld(given["key"]),
        value=_as_bhld(given["value"]),
        output=_as_bhld(call.result.clone()),
        makers={name: call.maker_of(given[name]) for name in ("query", "key", "value")},
        spec=spec,
    )


def _mask_of(logits: Logits) -> Tensor | None:
    if logits.bias is None:
        return None
    if logits.bias.ndim == 4 and len(logits.leading) == 2:
        return logits.bias  # It broadcasts as it is.
    return _as_bhld(torch.atleast_2d(logits.bias), logits.leading)


def _eager_operands(logits: Logits, call: AtenCall) -> Operands:
    """`call` multiplies the softmax of `logits` by the values."""
    value = call.args[1]
    spec = AttentionSpec(
        attn_mask=_mask_of(logits),
        scale=logits.scale * (logits.cap or 1),  # A softcap divides by the cap inside its tanh.
        softcap=logits.cap,
        sinks=logits.sinks,
    )
    return Operands(
        query=_as_bhld(logits.query, logits.leading),
        key=_as_bhld(logits.key, logits.leading),
        value=_as_bhld(value, logits.leading),
        output=_as_bhld(call.result.clone(), logits.leading),
        makers={
            "query": logits.query_maker,
            "key": logits.key_maker,
            "value": call.maker_of(value),
        },
        spec=spec,
    )


def _weights_after(weights: _Weights, call: AtenCall) -> _Weights | None:
    has_sinks = weights.logits is not None and weights.logits.sinks is not None
    drops_sinks = has_sinks and call.op == "slice"
    if call.op in formula.NEUTRAL_OPS or drops_sinks:
        return weights
    if call.result.shape == call.args[0].shape:
        return _Weights(logits=None)
    return None


class Finder:
    def __init__(self) -> None:
        self.calls: list[FoundCall] = []
        self._tags = WeakIdKeyDictionary()

    def observe(self, call: AtenCall) -> None:
        if call.result.ndim < 3 or not call.result.is_floating_point():
            return
        found = self._attention_ending_in(call)
        if found is not None:
            self.calls.append(found)
            return
        tag = self._tag_of_result(call)
        if tag is None:
            self._tags.pop(call.result, None)  # An op in place leaves the old tag wrong.
        else:
            self._tags[call.result] = tag

    def _attention_ending_in(self, call: AtenCall) -> FoundCall | None:
        if call.op == "scaled_dot_product_attention":
            return FoundCall(call.node, _fused_operands(call))
        if call.op not in _MATMULS:
            return None
        weights = self._tags.get(call.args[0])
        if not isinstance(weights, _Weights):
            return None
        if weights.logits is None:
            return FoundCall(call.node, operands=None)
        return FoundCall(call.node, _eager_operands(weights.logits, call))

    def _tag_of_result(self, call: AtenCall) -> _Tag | None:
        if call.op in _MATMULS:
            return formula.from_product(call)
        if call.op == "baddbmm":
            return formula.from_baddbmm(call)
        if call.op == "cat" and len(call.args[0]) == 2:
            first = self._tags.get(call.args[0][0])
            return formula.with_sinks(first, call) if isinstance(first, Logits) else None

        tagged = (arg for arg in call.args if isinstance(arg, Tensor) and arg in self._tags)
        x = next(tagged, None)
        tag = None if x is None else self._tags[x]
        if call.op in _SOFTMAXES and call.args[1] in (-1, call.result.ndim - 1):
            return _Weights(tag if isinstance(tag, Logits) else None)
        if isinstance(tag, _Weights):
            return _weights_after(tag, call)
        if isinstance(tag, Logits) and x is not None:
            return formula.after(tag, x, call)
        return None
