"""Recognises attention in a stream of ops: one SDPA call, or matmul, softmax and matmul.

Each tensor on the way from Q times K to the output is tagged with the formula so far.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vllm_toy.workbench.tape import Node

_MATMULS = ("matmul", "bmm")
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
# They change the dtype or the leading axes at most.
_NEUTRAL = (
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
_HIDING = -1e4


@dataclass(frozen=True)
class Call:
    """One attention call. Tensors are `[B, H, L, D]`, or missing for an unknown formula."""

    node: Node
    tensors: dict[str, Tensor]
    sources: dict[str, Node]
    spec: dict[str, Any]


@dataclass(frozen=True)
class _Logits:
    query: Tensor
    key: Tensor
    sources: dict[str, Node]
    leading: torch.Size  # The batch and head axes, as last seen with both.
    scale: float = 1.0
    cap: float | None = None  # The factor outside a tanh.
    bias: Tensor | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class _Weights:
    logits: _Logits | None


def _number(x: Any) -> float | None:
    return (
        float(x)
        if isinstance(x, int | float) or (isinstance(x, Tensor) and x.numel() == 1)
        else None
    )


def _as_bhld(x: Tensor, leading: torch.Size) -> Tensor:
    if x.ndim != len(leading) + 2 and x.shape[:-2].numel() == leading.numel():
        x = x.reshape(*leading, *x.shape[-2:])
    x = x.expand(*leading, *x.shape[-2:])
    return x.reshape(-1, leading[-1] if leading else 1, *x.shape[-2:])


def _step(
    op: str, tag: _Logits, x: Tensor, args: tuple[Any, ...], result: Tensor
) -> _Logits | None:
    """The formula after `op`, whose argument `x` had `tag`. None if we cannot follow."""
    other = next((arg for arg in args if arg is not x), None)
    number, hide = _number(other), None
    if op in _NEUTRAL and result.shape[-2:] == x.shape[-2:]:
        if tag.bias is not None and result.shape != x.shape:
            tag = dataclasses.replace(tag, bias=tag.bias.expand(x.shape).reshape(result.shape))
        return dataclasses.replace(tag, leading=max(tag.leading, result.shape[:-2], key=len))
    if op in ("mul", "div") and number and tag.sinks is None and (op == "mul" or args[0] is x):
        factor = number if op == "mul" else 1 / number
        scaled: dict[str, Any] = (
            {"scale": tag.scale * factor} if tag.cap is None else {"cap": tag.cap * factor}
        )
        return dataclasses.replace(
            tag, bias=None if tag.bias is None else tag.bias * factor, **scaled
        )
    if op == "tanh" and tag.cap is None and tag.bias is None:
        return dataclasses.replace(tag, cap=1.0)
    if op == "sub" and args[0] is x and isinstance(other, Tensor) and other.shape[-1:] == (1,):
        return tag  # A softmax does not see a shift of its row.
    if op == "add" and isinstance(other, Tensor) and tag.sinks is None:
        return dataclasses.replace(
            tag, bias=other if tag.bias is None else tag.bias.double() + other
        )
    if op == "masked_fill" and (_number(args[2]) or 0) <= _HIDING:
        hide = args[1]
    if op == "where" and args[1] is x and (_number(args[2]) or 0) <= _HIDING:
        hide = ~args[0]
    if hide is not None:
        return dataclasses.replace(
            tag, bias=torch.where(hide, -torch.inf, 0.0 if tag.bias is None else tag.bias)
        )
    return None


class Finder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._tags = WeakIdKeyDictionary()

    def observe(
        self,
        node: Node,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        source: Callable[[Any], Node],
    ) -> None:
        """`source` gives the node that made one of the arguments."""
        op = node.op.removesuffix("_")
        if not isinstance(result, Tensor) or result.ndim < 3 or not result.is_floating_point():
            return
        if op == "scaled_dot_product_attention":
            self._fused(node, args, kwargs, result, source)
            return
        x = next((arg for arg in args if isinstance(arg, Tensor) and arg in self._tags), None)
        tag = None if x is None else self._tags[x]
        new: _Logits | _Weights | None = None
        if op in _MATMULS and isinstance(tag, _Weights) and x is args[0]:
            self._eager(node, tag.logits, args[1], result, source)
        elif op in (*_MATMULS, "baddbmm"):
            new = self._product(op, args, kwargs, result, source)
        elif op in _SOFTMAXES and args[1] in (-1, result.ndim - 1):
            new = _Weights(tag if isinstance(tag, _Logits) else None)
        elif isinstance(tag, _Weights):
            drops_sink = op == "slice" and tag.logits is not None and tag.logits.sinks is not None
            new = (
                tag
                if op in _NEUTRAL or drops_sink
                else _Weights(None)
                if result.shape == args[0].shape
                else None
            )
        elif isinstance(tag, _Logits) and x is not None:
            new = _step(op, tag, x, args, result)
        elif (
            op == "cat"
            and len(args[0]) == 2
            and isinstance(first := self._tags.get(args[0][0]), _Logits)
        ):
            is_sink = result.ndim == 4 and result.shape[-1] == args[0][0].shape[-1] + 1
            new = dataclasses.replace(first, sinks=args[0][1][0, :, 0, 0]) if is_sink else None
        if new is not None:
            self._tags[result] = new
        else:
            self._tags.pop(result, None)  # An op in place leaves the old tag wrong.

    def _product(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
        source: Callable[[Any], Node],
    ) -> _Logits | None:
        query, key = args[-2:]
        if min(query.ndim, key.ndim) < 3:
            return None
        logits = _Logits(
            query, key.mT, {"query": source(query), "key": source(key)}, result.shape[:-2]
        )
        if op != "baddbmm":
            return logits
        beta = kwargs.get("beta", 1)
        return dataclasses.replace(
            logits, scale=float(kwargs.get("alpha", 1)), bias=beta * args[0] if beta else None
        )

    def _fused(
        self,
        node: Node,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
        source: Callable[[Any], Node],
    ) -> None:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = {name: given[name] for name in names[:3]} | {"output": result.clone()}
        spec = {
            name: given[name]
            for name in ("attn_mask", "is_causal", "scale")
            if given.get(name) is not None
        }
        tensors = {name: _as_bhld(x, x.shape[:-2]) for name, x in tensors.items()}
        self.calls.append(
            Call(node, tensors, {name: source(given[name]) for name in names[:3]}, spec)
        )

    def _eager(
        self,
        node: Node,
        logits: _Logits | None,
        value: Tensor,
        result: Tensor,
        source: Callable[[Any], Node],
    ) -> None:
        if logits is None:
            self.calls.append(Call(node, {}, {}, {}))
            return
        tensors = {
            "query": logits.query,
            "key": logits.key,
            "value": value,
            "output": result.clone(),
        }
        spec: dict[str, Any] = {
            "scale": logits.scale * (logits.cap or 1),
            "softcap": logits.cap,
            "sinks": logits.sinks,
        }
        if (bias := logits.bias) is not None:
            spec["attn_mask"] = (
                bias
                if bias.ndim == 4 == len(logits.leading) + 2
                else _as_bhld(torch.atleast_2d(bias), logits.leading)
            )
        tensors = {name: _as_bhld(x, logits.leading) for name, x in tensors.items()}
        spec = {name: x for name, x in spec.items() if x is not None}
        self.calls.append(Call(node, tensors, logits.sources | {"value": source(value)}, spec))
