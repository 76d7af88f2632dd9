"""Step 2: how far rounding may move each rotated row."""

from torch import Tensor

from vllm_toy.oracle.precision import Precision
from vllm_toy.oracle.rope.exact import Rotation

# Rotating in the working format rounds the table, the products and their sum.
TIGHT_MARGIN = 2.5
# Truncating instead doubles each of them.
COARSE_MARGIN = 6.0
# Units of float32 roundoff in an angle: its exponent, power, reciprocal and product are rounded.
_ANGLE_ERROR = 8.0


def row_budget(before: Tensor, rotation: Rotation, precision: Precision, margin: float) -> Tensor:
    """`[B, N, H]`, for rows that were `before`, `[B, N, H, D]`."""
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
