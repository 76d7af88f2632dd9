"""The formula behind a tensor of logits, and how each ATen op changes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vllm_toy.workbench.graph import Node

# They change the dtype or the leading axes at most.
NEUTRAL_OPS = (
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
    maker_of: Callable[[Tensor], Node]  # The node that made one of the arguments.

    @property
    def op(self) -> str:
        """The same for an op and for its variant in place."""
        return self.node.op.removesuffix("_")

    def operand_besides(self, x: Tensor) -> object:
        return next((arg for arg in self.args if arg is not x), None)


@dataclass(frozen=True)
class Logits:
    """`scale * query @ key.mT + bias`. With a cap, `cap * tanh(scale * query @ key.mT) + bias`."""

    query: Tensor  # [..., L, D]
    key: Tensor  # [..., S, D]
    query_maker: Node
    key_maker: Node
    leading: torch.Size  # The batch and head axes, as last seen with both.
    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None  # Minus infinity hides a key.
    sinks: Tensor | None = None  # [H], appended as one more column.


def from_product(call: AtenCall) -> Logits | None:
    """Any batched product may turn out to be Q times K."""
    query, transposed_key = call.args[-2:]
    if min(query.ndim, transposed_key.ndim) < 3:
        return None
    return Logits(
        query=query,
        key=transposed_key.mT,
        query_maker=call.maker_of(query),
        key_maker=call.maker_of(transposed_key),
        leading=call.result.shape[:-2],
    )


def from_baddbmm(call: AtenCall) -> Logits | None:
    """It computes `beta * bias + alpha * query @ transposed_key`."""
    logits = from_product(call)
    if logits is None:
        return None
    alpha = call.kwargs.get("alpha", 1)
    beta = call.kwargs.get("beta", 1)
    bias = beta * call.args[0] if beta else None
    return replace(logits, scale=float(alpha), bias=bias)


def with_sinks(logits: Logits, call: AtenCall) -> Logits | None:
    """After a `cat` of two tensors, of which the first holds `logits`."""
    scores, appended = call.args[0]
    if call.result.ndim != 4 or call.result.shape[-1] != scores.shape[-1] + 1:
        return None
    return replace(logits, sinks=appended[0, :, 0, 0])


def _number(value: object) -> float | None:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value)
    return None


def _hides(fill: object) -> bool:
    number = _number(fill)
    return number is not None and number <= _HIDING_FILL


def _scaled(logits: Logits, factor: float) -> Logits | None:
    if logits.sinks is not None:
        return None
    bias = None if logits.bias is None else logits.bias * factor
    if logits.cap is None:
        return replace(logits, scale=logits.scale * factor, bias=bias)
    return replace(logits, cap=logits.cap * factor, bias=bias)


def _biased(logits: Logits, addend: Tensor) -> Logits:
    bias = addend if logits.bias is None else logits.bias.double() + addend
    return replace(logits, bias=bias)


def _hidden(logits: Logits, is_hidden: Tensor) -> Logits:
    bias = 0.0 if logits.bias is None else logits.bias
    return replace(logits, bias=torch.where(is_hidden, -torch.inf, bias))


def _neutral(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    shape = call.result.shape
    if shape[-2:] != x.shape[-2:]:
        return None
    bias = logits.bias
    if bias is not None and shape != x.shape:
        bias = bias.expand(x.shape).reshape(shape)
    leading = max(logits.leading, shape[:-2], key=len)
    return replace(logits, bias=bias, leading=leading)


def _mul(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    factor = _number(call.operand_besides(x))
    return _scaled(logits, factor) if factor else None


def _div(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    divisor = _number(call.operand_besides(x))
    if call.args[0] is not x or not divisor:
        return None
    return _scaled(logits, 1 / divisor)


def _tanh(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    if logits.cap is not None or logits.bias is not None:
        return None
    return replace(logits, cap=1.0)


def _sub(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    """A softmax does not see a shift of its row."""
    shift = call.operand_besides(x)
    is_per_row = isinstance(shift, Tensor) and shift.shape[-1:] == (1,)
    return logits if call.args[0] is x and is_per_row else None


def _add(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    """It computes `first + alpha * second`."""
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


def _masked_fill(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    _, is_filled, fill = call.args
    return _hidden(logits, is_filled) if _hides(fill) else None


def _where(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    is_kept, kept, fill = call.args
    return _hidden(logits, ~is_kept) if kept is x and _hides(fill) else None


_RULES = {
    **dict.fromkeys(NEUTRAL_OPS, _neutral),
    "mul": _mul,
    "div": _div,
    "tanh": _tanh,
    "sub": _sub,
    "add": _add,
    "masked_fill": _masked_fill,
    "where": _where,
}


def after(logits: Logits, x: Tensor, call: AtenCall) -> Logits | None:
    """The formula of the call's result, if its argument `x` has `logits`. None if we lose it."""
    rule = _RULES.get(call.op)
    return None if rule is None else rule(logits, x, call)
