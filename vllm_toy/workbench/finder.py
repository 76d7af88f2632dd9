"""Recognises attention in a stream of ops: one SDPA call, or matmul, softmax and matmul.

Each tensor on the way from Q times K to the output is tagged with the formula so far.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.workbench.graph import Node

_MATMULS = ("matmul", "bmm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_SDPA_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# Ops that change the dtype or the leading axes at most.
_NEUTRAL_OPS = (
    "to",
    "_to_copy",
    "type_as",
    "contiguous",
    "clone",
    "detach",
    "alias",
    "dropout",
    "view",
    "reshape",
    "_unsafe_view",
)
_HIDING_FILL = -1e4


@dataclass(frozen=True)
class AtenCall:
    """One op that the model ran, and that returned a tensor."""

    node: Node
    args: tuple[Any, ...]  # Each op's schema gives these their types.
    kwargs: Mapping[str, Any]
    result: Tensor
    producer_of: Callable[[Tensor], Node]  # The node that made one of the arguments.

    @property
    def op(self) -> str:
        """The op's name, without the "_" of a variant that writes in place."""
        return self.node.op.removesuffix("_")

    def operand_besides(self, x: Tensor) -> object:
        return next((arg for arg in self.args if arg is not x), None)


@dataclass(frozen=True)
class Operands:
    """The inputs and output of an attention call, each `[B, H, L, D]`, and its settings."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    producers: dict[str, Node]  # Of "query", "key" and "value".
    spec: AttentionSpec

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"query": self.query, "key": self.key, "value": self.value, "output": self.output}


class FoundCall(NamedTuple):
    """An attention call among the ops of a run."""

    node: Node  # The op that made its output.
    operands: Operands | None  # None for an unknown formula.


@dataclass(frozen=True)
class _LogitsFormula:
    """How a tensor that may turn out to be attention logits was computed.

    That is `scale * query @ key.mT + bias`, or with a cap `cap * tanh(scale * query @ key.mT) +
    bias`.
    """

    query: Tensor  # [..., L, D]
    key: Tensor  # [..., S, D]
    query_producer: Node
    key_producer: Node
    leading: torch.Size  # The batch and head axes, as last seen with both.
    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None  # Minus infinity hides a key.
    sinks: Tensor | None = None  # [H], appended as one more column.


@dataclass(frozen=True)
class _SoftmaxWeights:
    """The result of a softmax over the last axis."""

    logits: _LogitsFormula | None  # None for an unknown formula.


_Tag = _LogitsFormula | _SoftmaxWeights


class AttentionFinder:
    """Observes the ops of one run, and collects its attention calls in `calls`."""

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
        if not isinstance(weights, _SoftmaxWeights):
            return None
        if weights.logits is None:
            return FoundCall(call.node, operands=None)
        return FoundCall(call.node, _eager_operands(weights.logits, call))

    def _tag_of_result(self, call: AtenCall) -> _Tag | None:
        if call.op in _MATMULS:
            return _from_product(call)
        if call.op == "baddbmm":
            return _from_baddbmm(call)
        if call.op == "cat" and len(call.args[0]) == 2:
            first = self._tags.get(call.args[0][0])
            return _with_sinks(first, call) if isinstance(first, _LogitsFormula) else None

        tagged = (arg for arg in call.args if isinstance(arg, Tensor) and arg in self._tags)
        x = next(tagged, None)
        tag = None if x is None else self._tags[x]
        if call.op in _SOFTMAXES and call.args[1] in (-1, call.result.ndim - 1):
            return _SoftmaxWeights(tag if isinstance(tag, _LogitsFormula) else None)
        if isinstance(tag, _SoftmaxWeights):
            return _weights_after(tag, call)
        if isinstance(tag, _LogitsFormula) and x is not None:
            return _logits_after(tag, x, call)
        return None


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
        producers={name: call.producer_of(given[name]) for name in ("query", "key", "value")},
        spec=spec,
    )


def _eager_operands(logits: _LogitsFormula, call: AtenCall) -> Operands:
    """The operands of an eager call, where `call` multiplies the softmax of `logits` by V."""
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
        producers={
            "query": logits.query_producer,
            "key": logits.key_producer,
            "value": call.producer_of(value),
        },
        spec=spec,
    )


def _mask_of(logits: _LogitsFormula) -> Tensor | None:
    if logits.bias is None:
        return None
    if logits.bias.ndim == 4 and len(logits.leading) == 2:
        return logits.bias  # It broadcasts as it is.
    return _as_bhld(torch.atleast_2d(logits.bias), logits.leading)


def _as_bhld(x: Tensor, leading: torch.Size | None = None) -> Tensor:
    """Reshape to `[B, H, L, D]`.

    `leading` are the batch and head axes that `x` has, broadcasts to or has merged.
    """
    if leading is None:
        leading = x.shape[:-2]
    matrix = x.shape[-2:]
    if x.ndim != len(leading) + 2 and x.shape[:-2].numel() == leading.numel():
        x = x.reshape(*leading, *matrix)
    num_heads = leading[-1] if leading else 1
    return x.expand(*leading, *matrix).reshape(-1, num_heads, *matrix)


def _weights_after(weights: _SoftmaxWeights, call: AtenCall) -> _SoftmaxWeights | None:
    """The tag of an op's result, if its argument is a softmax's. None if the shape is lost."""
    has_sinks = weights.logits is not None and weights.logits.sinks is not None
    drops_sinks = has_sinks and call.op == "slice"
    if call.op in _NEUTRAL_OPS or drops_sinks:
        return weights
    if call.result.shape == call.args[0].shape:
        return _SoftmaxWeights(logits=None)
    return None


def _logits_after(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    """The formula of an op's result, if its argument `x` has `logits`. None if unknown."""
    rule = _RULES.get(call.op)
    return None if rule is None else rule(logits, x, call)


def _from_product(call: AtenCall) -> _LogitsFormula | None:
    """Start a formula at a batched product, since any may turn out to be Q times K."""
    query, transposed_key = call.args[-2:]
    if min(query.ndim, transposed_key.ndim) < 3:
        return None
    return _LogitsFormula(
        query=query,
        key=transposed_key.mT,
        query_producer=call.producer_of(query),
        key_producer=call.producer_of(transposed_key),
        leading=call.result.shape[:-2],
    )


def _from_baddbmm(call: AtenCall) -> _LogitsFormula | None:
    """Start a formula at `beta * bias + alpha * query @ transposed_key`."""
    logits = _from_product(call)
    if logits is None:
        return None
    alpha = call.kwargs.get("alpha", 1)
    beta = call.kwargs.get("beta", 1)
    bias = beta * call.args[0] if beta else None
    return replace(logits, scale=float(alpha), bias=bias)


def _with_sinks(logits: _LogitsFormula, call: AtenCall) -> _LogitsFormula | None:
    """Follow a `cat` that appends one column of sinks to `logits`."""
    scores, appended = call.args[0]
    if call.result.ndim != 4 or call.result.shape[-1] != scores.shape[-1] + 1:
        return None
    return replace(logits, sinks=appended[0, :, 0, 0])


def _scaled(logits: _LogitsFormula, factor: float) -> _LogitsFormula | None:
    if logits.sinks is not None:
        return None
    bias = None if logits.bias is None else logits.bias * factor
    if logits.cap is None:
        return replace(logits, scale=logits.scale * factor, bias=bias)
    return replace(logits, cap=logits.cap * factor, bias=bias)


def _biased(logits: _LogitsFormula, addend: Tensor) -> _LogitsFormula:
    bias = addend if logits.bias is None else logits.bias.double() + addend
    return replace(logits, bias=bias)


def _hidden(logits: _LogitsFormula, is_hidden: Tensor) -> _LogitsFormula:
    bias = 0.0 if logits.bias is None else logits.bias
    return replace(logits, bias=torch.where(is_hidden, -torch.inf, bias))


def _number(value: object) -> float | None:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value)
    return None


def _hides(fill: object) -> bool:
    number = _number(fill)
    return number is not None and number <= _HIDING_FILL


def _neutral(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    shape = call.result.shape
    if shape[-2:] != x.shape[-2:]:
        return None
    bias = logits.bias
    if bias is not None and shape != x.shape:
        bias = bias.expand(x.shape).reshape(shape)
    leading = max(logits.leading, shape[:-2], key=len)
    return replace(logits, bias=bias, leading=leading)


def _mul(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    factor = _number(call.operand_besides(x))
    return _scaled(logits, factor) if factor else None


def _div(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    divisor = _number(call.operand_besides(x))
    if call.args[0] is not x or not divisor:
        return None
    return _scaled(logits, 1 / divisor)


def _tanh(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    if logits.cap is not None or logits.bias is not None:
        return None
    return replace(logits, cap=1.0)


def _sub(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    """Keep the formula if each row is only shifted, which does not change its softmax."""
    shift = call.operand_besides(x)
    is_per_row = isinstance(shift, Tensor) and shift.shape[-1:] == (1,)
    return logits if call.args[0] is x and is_per_row else None


def _add(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    """Follow `first + alpha * second`, where either may be the logits."""
    addend = call.operand_besides(x)
    if not isinstance(addend, Tensor) or logits.sinks is not None:
        return None
    alpha = call.kwargs.get("alpha", 1)
    if alpha == 1:
        return _biased(logits, addend)
    if call.args[0] is x:
        return _biased(logits, alpha * addend.double())
    scaled = _scaled(logits, alpha) if alpha else None
    return None if scaled is None else _biased(scaled, addend)


def _masked_fill(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    _, is_filled, fill = call.args
    return _hidden(logits, is_filled) if _hides(fill) else None


def _where(logits: _LogitsFormula, x: Tensor, call: AtenCall) -> _LogitsFormula | None:
    is_kept, kept, fill = call.args
    return _hidden(logits, ~is_kept) if kept is x and _hides(fill) else None


# How each op changes the formula. Any other op loses it.
_RULES = {
    **dict.fromkeys(_NEUTRAL_OPS, _neutral),
    "mul": _mul,
    "div": _div,
    "tanh": _tanh,
    "sub": _sub,
    "add": _add,
    "masked_fill": _masked_fill,
    "where": _where,
}
