"""Reads off the turn that a kernel gave each pair, and fits numbers to those turns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_toy.oracle.rope.comparison import RopeComparison
from vllm_toy.oracle.rope.exact import Rotation

# Truncating the table, the products and their sum shrinks a row by up to three units of roundoff.
_LEAST_GAIN_ERROR = 3.0
_SEARCHED_ROWS = 3
_FIRST_GUESSES = 512
_KEPT_GUESSES = 12
_ZOOM = 8
_ZOOMS = 8


@dataclass(frozen=True)
class MeasuredAngles:
    rotation: Rotation  # The right one.
    # [N, pairs], complex. The angle is the turn, and the size is how much the pair weighs.
    turns: Tensor
    gain: float  # The kernel's, or the right one if rounding can explain the difference.
    head_size: int

    def with_gain(self, rotation: Rotation) -> Rotation:
        return replace(rotation, gain=self.gain)


def measure_angles(comparison: RopeComparison) -> MeasuredAngles:
    """From the heads that have a wrong row."""
    rotation = comparison.rotation
    rows = comparison.in_wrong_heads[..., None]
    before = rotation.pairs(comparison.before.where(rows, 0))
    after = rotation.pairs(comparison.after.where(rows, 0).nan_to_num(0, 0, 0))
    turns = (after * before.conj()).sum(dim=(0, 2))
    gain = float(after.norm() / before.norm())
    tolerance = _LEAST_GAIN_ERROR * comparison.precision.result.roundoff
    has_other_gain = abs(gain / rotation.gain - 1) > tolerance
    head_size = comparison.before.shape[-1]
    return MeasuredAngles(rotation, turns, gain if has_other_gain else rotation.gain, head_size)


def fit_number(
    measured: MeasuredAngles, angles_at: Callable[[Tensor, Tensor], Tensor], low: float, high: float
) -> float:
    """The number between `low` and `high` whose angles agree best with the measured turns.

    `angles_at` takes guesses, `[G, 1]`, and positions, `[n, 1, pairs]`, and gives `[n, G, pairs]`.
    Fast pairs wrap around many times, so the search starts with the slow ones and zooms in.
    """
    rotation = measured.rotation
    by_position = rotation.positions.sum(dim=1).argsort(descending=True)
    spread = torch.linspace(0, len(by_position) - 1, _SEARCHED_ROWS).long().unique()
    rows = by_position[spread]
    positions = rotation.positions[rows][:, None, rotation.axes]
    seen = measured.turns[rows, None].angle()
    weights = measured.turns[rows, None].abs()

    guesses = torch.linspace(low, high, _FIRST_GUESSES, dtype=torch.float64)
    step = (high - low) / (_FIRST_GUESSES - 1)
    for _ in range(_ZOOMS):
        angles = angles_at(guesses[:, None], positions)
        # A pair that turns far between two neighbouring guesses says nothing about either.
        change = angles_at(guesses[:, None] + step, positions) - angles
        trust = (-change.square()).exp()
        # Agreement by chance has a mean cosine of 0, and must cost more than saying nothing.
        score = (weights * trust * ((seen - angles).cos() - 0.5)).sum(dim=(0, 2))
        best = guesses[score.nan_to_num(-torch.inf).topk(_KEPT_GUESSES).indices]
        step /= _ZOOM
        offsets = torch.arange(-_ZOOM // 2, _ZOOM // 2 + 1, dtype=torch.float64)
        guesses = (best[:, None] + step * offsets).flatten()
    return float(best[0])


def fit_frequencies(measured: MeasuredAngles) -> Tensor | None:
    """Each pair's own frequency, `[pairs]`. None unless four or more positions form a run."""
    positions = measured.rotation.positions
    is_run = positions.shape[1] == 1 and bool((positions.diff(dim=0) == 1).all())
    if not is_run or len(positions) < 4:
        return None
    frequencies = measured.rotation.frequencies

    def left_over() -> Tensor:
        return measured.turns * (-1j * positions * frequencies).exp()

    # Each step is precise enough that the next, over a longer distance, does not wrap around.
    for distance in (1, len(positions) // 2):
        rest = left_over()
        drift = (rest[distance:] * rest[:-distance].conj()).sum(dim=0)
        frequencies = frequencies + drift.angle() / distance
    rest = left_over()
    weights = rest.abs() * positions
    correction = (weights * rest.angle()).sum(dim=0) / (weights * positions).sum(dim=0)
    return frequencies + correction.nan_to_num(0)


def fit_axes(measured: MeasuredAngles) -> Tensor:
    """The axis of the positions that each pair followed, `[pairs]`."""
    rotation = measured.rotation
    angles = rotation.positions.T[..., None] * rotation.frequencies  # [axes, N, pairs]
    return (measured.turns * (-1j * angles).exp()).real.sum(dim=1).argmax(dim=0)
