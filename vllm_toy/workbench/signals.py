"""Whether a tensor is dead, half zero or not finite, and how its zeros lie."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_toy.oracle.attention.health import DEAD_RMS, MANY_ZEROS
from vllm_toy.oracle.pattern import spans

Symptom = Literal["non_finite", "dead", "many_zeros"]


class Signal(NamedTuple):
    non_finite: bool
    dead: bool
    many_zeros: bool
    zero_rows: bool  # Many whole vectors along the last axis are zero.

    @classmethod
    def of(cls, value: Any) -> "Signal | None":
        tensors = [
            x
            for x in tree_leaves(value)
            if isinstance(x, Tensor) and x.is_floating_point() and x.numel()
        ]
        if not tensors:
            return None
        signals = []
        for x in tensors:
            rms = float(torch.linalg.vector_norm(x.float())) / x.numel() ** 0.5
            zeros = int(x.count_nonzero()) <= (1 - MANY_ZEROS) * x.numel()
            rows = zeros and bool((~x.any(dim=-1)).float().mean() >= MANY_ZEROS)
            signals.append(
                (not rms < torch.inf and not x.isfinite().all(), rms < DEAD_RMS, zeros, rows)
            )
        return cls(*map(any, zip(*signals, strict=True)))


def describe_zeros(x: Tensor, axes: Sequence[str]) -> str:
    """`axes` names the last axes of `x`, in the plural."""
    zero = (x == 0).cpu()
    if zero.all():
        return "every element is zero"
    parts = []
    for axis, name in enumerate(axes, zero.ndim - len(axes)):
        whole = zero.movedim(axis, 0).reshape(zero.shape[axis], -1).all(dim=1)
        if len(whole) >= 4 and any(
            whole[first::2].all() and not whole[1 - first :: 2].all() for first in (0, 1)
        ):
            hint = ", which suggests a misread dtype, such as 16-bit data read at the wrong width"
            parts.append(f"every other one of the {name}{hint}")
        elif whole.any():
            parts.append(f"{name} {spans(whole.nonzero().flatten().tolist())}")
    layout = "; ".join(parts) or "scattered"
    return f"{zero.float().mean():.0%} of the elements are exactly zero: {layout}"
