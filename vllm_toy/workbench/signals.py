"""Whether a tensor is dead, half zero or not finite, and how its zeros lie."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_toy.oracle.attention.comparison.health import DEAD_RMS, MANY_ZEROS
from vllm_toy.oracle.pattern import spans

Symptom = Literal["non_finite", "dead", "many_zeros"]


def tensors_in(value: object) -> list[Tensor]:
    """At any depth of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Signal(NamedTuple):
    non_finite: bool
    dead: bool
    many_zeros: bool
    zero_rows: bool  # Many whole vectors along the last axis are zero.

    @classmethod
    def of(cls, value: object) -> "Signal | None":
        """What any floating-point tensor in `value` shows. None if there is no such tensor."""
        signals = [_measure(x) for x in tensors_in(value) if x.is_floating_point() and x.numel()]
        if not signals:
            return None
        return cls(
            non_finite=any(signal.non_finite for signal in signals),
            dead=any(signal.dead for signal in signals),
            many_zeros=any(signal.many_zeros for signal in signals),
            zero_rows=any(signal.zero_rows for signal in signals),
        )

    def shows(self, symptom: Symptom) -> bool:
        return getattr(self, symptom)


def _measure(x: Tensor) -> Signal:
    rms = float(torch.linalg.vector_norm(x.float())) / x.numel() ** 0.5
    # A finite norm saves a pass. An infinite one may be the norm's own overflow.
    non_finite = not rms < torch.inf and not x.isfinite().all()
    many_zeros = int(x.count_nonzero()) <= (1 - MANY_ZEROS) * x.numel()
    zero_rows = many_zeros and bool((~x.any(dim=-1)).float().mean() >= MANY_ZEROS)
    return Signal(non_finite, dead=rms < DEAD_RMS, many_zeros=many_zeros, zero_rows=zero_rows)


def _alternates(is_zero: Tensor) -> bool:
    """Whether all the even entries are set or all the odd ones, but not both."""
    return len(is_zero) >= 4 and bool(is_zero[0::2].all() != is_zero[1::2].all())


def describe_zeros(x: Tensor, axes: Sequence[str]) -> str:
    """`axes` names the last axes of `x`, in the plural."""
    zero = (x == 0).cpu()
    if zero.all():
        return "every element is zero"
    parts = []
    for axis, name in enumerate(axes, zero.ndim - len(axes)):
        slices = zero.movedim(axis, 0).reshape(zero.shape[axis], -1)
        slice_is_zero = slices.all(dim=1)
        if _alternates(slice_is_zero):
            hint = ", which suggests a misread dtype, such as 16-bit data read at the wrong width"
            parts.append(f"every other one of the {name}{hint}")
        elif slice_is_zero.any():
            indices = slice_is_zero.nonzero().flatten().tolist()
            parts.append(f"{name} {spans(indices)}")
    layout = "; ".join(parts) or "scattered"
    return f"{zero.float().mean():.0%} of the elements are exactly zero: {layout}"
