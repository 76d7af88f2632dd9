"""Steps 2 and 3: how far rounding may move each rotated row, and the kernel's error in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vllm_toy.oracle.precision import Precision, working_precision
from vllm_toy.oracle.rope.exact import Rotation

# Rotating in the working format rounds the table, the products and their sum.
TIGHT_MARGIN = 2.5
# Truncating instead doubles each of them.
COARSE_MARGIN = 6.0
# Units of float32 roundoff in an angle: its exponent, power, reciprocal and product are rounded.
_ANGLE_ERROR = 8.0


def side_by_side(query: Tensor, key: Tensor) -> Tensor:
    """Join the heads of two `[..., N, heads, D]`, query first, as one float64 `[B, N, H, D]`."""
    parts = [x.cpu().double().reshape(-1, *x.shape[-3:]) for x in (query, key)]
    return torch.cat(parts, dim=2)


@dataclass(frozen=True)
class RopeComparison:
    """A kernel's rotated rows beside the exact ones. Properties are `[B, N, H]` unless stated."""

    rotation: Rotation
    before: Tensor  # [B, N, H, D], from `side_by_side`
    after: Tensor
    num_query_heads: int
    precision: Precision

    @classmethod
    def of(
        cls, tensors: Sequence[Tensor], rotation: Rotation, dtype: str | None
    ) -> "RopeComparison":
        """Compare the query and key before and after RoPE, each `[..., N, heads, D]`."""
        query, key, rotated_query, rotated_key = tensors
        before = side_by_side(query, key)
        after = side_by_side(rotated_query, rotated_key)
        return cls(rotation, before, after, query.shape[-2], working_precision(dtype, tensors))

    def against(self, rotation: Rotation) -> "RopeComparison":
        """Compare the same rows with another rotation."""
        return replace(self, rotation=rotation)

    @cached_property
    def checkable(self) -> Tensor:
        return self.before.isfinite().all(dim=-1)

    @cached_property
    def expected(self) -> Tensor:
        """The exact result, `[B, N, H, D]`."""
        return self.rotation.apply(self.before)

    @cached_property
    def error(self) -> Tensor:
        return (self.after - self.expected).norm(dim=-1)

    @cached_property
    def ratio(self) -> Tensor:
        """Each row's error over its tight budget."""
        return self._ratio(self.error, TIGHT_MARGIN)

    @property
    def in_wrong_heads(self) -> Tensor:
        """Which rows can be checked and lie in a head that has a wrong row."""
        return self.checkable & (self.ratio > 1).any(dim=1, keepdim=True)

    @property
    def query_ratio(self) -> Tensor:
        return self.ratio[..., : self.num_query_heads]

    @property
    def key_ratio(self) -> Tensor:
        return self.ratio[..., self.num_query_heads :]

    @property
    def ratio_by_head(self) -> Tensor:
        """The worse ratio of each query head and its key head, `[B, query heads, N]`."""
        group = self.num_query_heads // self.key_ratio.shape[-1]
        key_ratio = self.key_ratio.repeat_interleave(group, dim=-1)
        return self.query_ratio.maximum(key_ratio).transpose(1, 2)

    @property
    def is_within_budget(self) -> bool:
        return bool(self.ratio.max() <= 1)

    @property
    def is_within_coarse_budget(self) -> bool:
        return bool(self._ratio(self.error, COARSE_MARGIN).max() <= 1)

    @property
    def is_exercised(self) -> bool:
        """Whether a kernel that rotated nothing would fail."""
        change = (self.before - self.expected).norm(dim=-1)
        return bool(self._ratio(change, TIGHT_MARGIN).max() > 1)

    def _ratio(self, error: Tensor, margin: float) -> Tensor:
        allowed = row_budget(self.before, self.rotation, self.precision, margin)
        ratio = (error / allowed).nan_to_num_(torch.inf, torch.inf)
        return ratio.where(self.checkable, 0)


def allow_constant_shift(comparison: RopeComparison) -> RopeComparison:
    """Allow each whole sequence a constant phase, if that is all that is off.

    Attention cannot see such a phase. The result's rotation has one only if it was needed.
    """
    rotation = comparison.rotation
    if comparison.is_within_budget or not rotation.seq_lens:
        return comparison
    agreement = rotation.pairs(comparison.after) * rotation.pairs(comparison.expected).conj()
    by_row = agreement.nan_to_num_(0, 0, 0).sum(dim=(0, 2))  # [N, pairs]
    by_sequence = torch.stack([part.sum(dim=0) for part in by_row.split(rotation.seq_lens)])
    phase = by_sequence.angle().repeat_interleave(torch.tensor(rotation.seq_lens), dim=0)
    shifted = comparison.against(replace(rotation, phase=phase))
    return shifted if shifted.is_within_budget else comparison


def row_budget(before: Tensor, rotation: Rotation, precision: Precision, margin: float) -> Tensor:
    """The error, `[B, N, H]`, that rounding may cause in rotating `before`, `[B, N, H, D]`."""
    result = precision.result
    size = before.norm(dim=-1) + result.tiny * before.shape[-1]
    from_products = margin * result.roundoff * size
    drift = rotation.pairs(before).abs() * _angle_sizes(rotation)[:, None]
    from_angles = _ANGLE_ERROR * precision.accumulator_roundoff * drift.norm(dim=-1)
    return max(1.0, rotation.gain) * (from_products + from_angles)


def _angle_sizes(rotation: Rotation) -> Tensor:
    """How large the kernel's own angles were, `[N, pairs]`, which sets their float32 error."""
    # A fitted phase does not tell how far the positions were shifted.
    shift = 0 if rotation.phase is None else max(len(rotation.positions), 1024)
    positions = rotation.positions.abs()[:, rotation.axes] + shift
    return positions * rotation.frequencies.abs()
