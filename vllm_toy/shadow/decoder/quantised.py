"""Our own history as a float8 cache should hold it. Against that, a check needs no wider budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.float8 import Float8Scales
from vllm_toy.oracle.finding import Finding, Location, Verdict

# Kernels divide by the scale in their own ways, some in 16 bits, so a near tie may go either way.
_TIE = 2.0**-7


class _Quantiser(NamedTuple):
    dtype: torch.dtype
    scale: Tensor  # [heads, 1]

    def clipped(self, x: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max * self.scale
        return x.float().clamp(-largest, largest)

    def rounded(self, x: Tensor) -> Tensor:
        """Float32, for `[tokens, heads, D]`. It undoes a later rounding to 16 bits."""
        return (self.clipped(x) / self.scale).to(self.dtype).float() * self.scale

    def rounded_like(self, x: Tensor, held: Tensor) -> Tensor:
        """As `rounded`, but where `held` is as near to `x`, that."""
        ours = self.rounded(x)
        exact = self.clipped(x)
        is_tie = (held - exact).abs() <= (ours - exact).abs() + _TIE * exact.abs()
        return held.where(is_tie, ours)


@dataclass(frozen=True)
class QuantisedCache:
    cache_dtype: str
    scales: Float8Scales

    def _of(self, scale: Tensor) -> _Quantiser:
        return _Quantiser(getattr(torch, self.cache_dtype), scale)

    def query(self, query: Tensor) -> Tensor:
        """The exact values of a query that arrived in float8. Any other stays as it is."""
        scale = self.scales.query
        return query if scale is None else _Quantiser(torch.float8_e4m3fn, scale).rounded(query)

    def held(self, read: KV) -> KV:
        """The exact values of what was read from the cache."""
        key = self._of(self.scales.key).rounded(read.key)
        return KV(key, self._of(self.scales.value).rounded(read.value))

    def history(self, received: KV, held: KV) -> KV:
        """`held` is what the cache has for the same tokens, and settles ties."""
        key = self._of(self.scales.key).rounded_like(received.key, held.key)
        return KV(key, self._of(self.scales.value).rounded_like(received.value, held.value))

    def check_range(self, received: KV, heads: range, position: int) -> Finding | None:
        """A bug if clipping costs more than rounding could. Our history would hide that."""
        info = torch.finfo(getattr(torch, self.cache_dtype))
        parts = {"k": (received.key, self.scales.key), "v": (received.value, self.scales.value)}
        for name, (x, scale) in parts.items():
            exact = x.float()
            loss = float((self._of(scale).clipped(exact) - exact).norm() / exact.norm())
            if loss > info.eps:
                evidence = (
                    f"{name.upper()} reaches {float((exact.abs() / scale).max()):.4g} times "
                    f"{name}_scale, and {self.cache_dtype} ends at {info.max:g}. Clipping changes "
                    f"it by {loss:.0%}. Calibrate the scales, or use --kv-cache-dtype auto."
                )
                return Finding(
                    Verdict.BUG,
                    ("kv_scale",),
                    budget_ratio=math.inf,
                    worst=Location(0, heads.start, position),
                    evidence=(evidence,),
                    head_ratios=(math.inf,) * len(heads),
                )
        return None
