"""The one rule that tells rounding from a fault in a model's parts and outputs.

A row is suspect if it is far off by itself, or if it belongs to a group whose median error or
common gain is too large. docs/method.md says how the thresholds were set.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules.row_errors import RowErrors, median


@dataclass(frozen=True)
class Thresholds:
    """The limits are multiples of the noise."""

    row: float
    median: float  # Of a request, or of fewer rows than `large_group`.
    large_group: int
    large_median: float
    # If given, groups are so many of the latest rows in a phase, and not phases and requests.
    latest: tuple[int, ...] = ()
    # The errors have passed the whole model, so their tails are long and routers mix the rows.
    is_end_to_end: bool = False

    def for_median_of(self, count: Tensor) -> Tensor:
        return torch.where(count >= self.large_group, self.large_median, self.median)


PARTS = Thresholds(row=5.0, median=2.2, large_group=32, large_median=1.7)
LOGPROBS = Thresholds(row=8.0, median=3.0, large_group=48, large_median=2.0, is_end_to_end=True)
LIVE = Thresholds(row=8.0, median=2.6, large_group=32, large_median=1.7, latest=(8, 32, 64))
SAMPLED = replace(LIVE, latest=())  # For single tokens of a recording.

MIN_GROUP = 8
LEAST_GAIN = 12.0  # In roundings. For a gain that is sought in errors which are within their noise.
STILL_OFF = 1.4  # Rows that are suspect only together with others must be this far off themselves.

_GAIN_LIMIT = 4.0  # In roundings. One rounded constant is a gain of up to 2.4.
_GAIN_SIGNIFICANCE = 6.0  # In standard errors.
_GAIN_IN_ONE_ROW = 4.0
_SEVERAL = 4
_MOSTLY = 0.6

# For errors from end to end.
_OVER_ANY_NOISE = 3.0
_LOUD = 0.9  # A quantile of the rows' noise.
_STRAYS = 2  # Rows, or this share of them if that is more:
_STRAY_SHARE = 0.01
_STRAY_REACH = 1.25


class Suspects(NamedTuple):
    """Masks, in the shape of the errors."""

    alone: Tensor  # Each is far off. A row that is merely sensitive can look like this.
    together: Tensor  # Too many are off, or off in the same direction.
    excused: Tensor  # Far off, but another routing within rounding explains it.

    @property
    def wrong(self) -> Tensor:
        return self.alone | self.together


class _Group(NamedTuple):
    rows: Tensor  # A mask of the rows that stand or fall together.
    evidence: Tensor  # A mask over the pool, of the rows that decide it.
    limit: Tensor | float
    tests_gain: bool = True


def find_suspects(
    errors: RowErrors, thresholds: Thresholds, rounding: float, pool: RowErrors | None = None
) -> Suspects:
    """Find the rows that rounding does not explain. `rounding` is that of one op.

    `pool` holds the rows that count as evidence, oldest first, if they are not just `errors`.
    """
    pool = errors if pool is None else pool
    ratio = errors.ratio()
    pooled_ratio = ratio if pool is errors else pool.ratio()
    is_far, alone = _far_rows(errors, thresholds)
    together = torch.zeros_like(is_far)
    for group in _groups(errors, pool, thresholds):
        is_large = group.evidence.sum(dim=0) >= MIN_GROUP
        if not is_large.any():
            continue
        is_off = is_large & (median(pooled_ratio, group.evidence) > group.limit)
        if is_off.any():
            is_off &= median(ratio, group.rows) > STILL_OFF
            if thresholds.is_end_to_end:
                is_off &= _is_beyond_rerouting(pool, group)
        gain = _proven_gain(pool, group.evidence, rounding) if group.tests_gain else None
        if gain is not None:
            is_off |= median(errors.gain, group.rows) / gain > 0.5
        together |= group.rows & is_off
    return Suspects(alone, together, is_far & ~alone)


def _groups(errors: RowErrors, pool: RowErrors, thresholds: Thresholds) -> Iterator[_Group]:
    if thresholds.latest:
        yield from _latest_rows(errors, pool, thresholds)
        return
    skips_ties = not thresholds.is_end_to_end
    for phase in errors.phases():
        untied = phase & ~errors.is_tied if skips_ties else phase
        # Where nearly every row is tied, most of them still take the same route.
        rows = untied if untied.sum() >= MIN_GROUP else phase
        yield _Group(rows, rows, thresholds.for_median_of(phase.sum()))
        for request in errors.requests_in(untied):
            yield _Group(request, request, thresholds.median, not thresholds.is_end_to_end)


def _latest_rows(errors: RowErrors, pool: RowErrors, thresholds: Thresholds) -> Iterator[_Group]:
    def judged_in(rows: RowErrors, is_decode: Tensor) -> Tensor:
        in_phase = rows.is_decode == is_decode
        return ~rows.error.isnan() & (in_phase[:, None] if rows.error.ndim > 1 else in_phase)

    for is_decode in errors.is_decode.unique():
        rows = judged_in(errors, is_decode)
        pooled = judged_in(pool, is_decode)
        from_the_end = pooled.flip(0).cumsum(dim=0).flip(0)
        for count in thresholds.latest:
            evidence = pooled & (from_the_end <= count)
            yield _Group(rows, evidence, thresholds.for_median_of(evidence.sum(dim=0)))


def _far_rows(errors: RowErrors, thresholds: Thresholds) -> tuple[Tensor, Tensor]:
    """Return the rows that are far off, and those of them that no other routing explains."""
    if thresholds.is_end_to_end and (errors.reach > errors.noise).any():
        return _far_rows_after_routers(errors, thresholds)
    budget = errors.budget()
    is_far = errors.error / budget > thresholds.row
    if thresholds.is_end_to_end:
        is_far &= errors.error > _OVER_ANY_NOISE * errors.noise.max()
        return is_far, is_far
    return is_far, is_far & ~(errors.unexplained / budget <= thresholds.row)


def _far_rows_after_routers(errors: RowErrors, thresholds: Thresholds) -> tuple[Tensor, Tensor]:
    """Find the far rows of a model with routers, and those that no other routing explains.

    Another expert moves a row, and through attention later ones, by far more than rounding.
    """
    is_tied = errors.is_tied
    # A tied row's noise may hold another routing, which its reach has already.
    limit = thresholds.row * (errors.noise * ~is_tied).clamp(min=errors.noise.median())
    is_beyond = (errors.unexplained > limit) | errors.error.isinf()
    # One rerouted token can tip another, in ways that no run met. That is rare, and moves a row
    # about as far as rerouting moves its like.
    furthest = torch.where(is_tied, (errors.reach * is_tied).max(), (errors.reach * ~is_tied).max())
    is_stray = is_beyond & (errors.error <= _STRAY_REACH * furthest + limit)
    if is_stray.sum() <= max(_STRAYS, _STRAY_SHARE * len(errors)):
        is_beyond = is_beyond & ~is_stray
    return errors.error > limit, is_beyond


def _is_beyond_rerouting(errors: RowErrors, group: _Group) -> Tensor:
    is_unexplained = median(errors.unexplained / errors.budget(), group.evidence) > group.limit
    return is_unexplained | (median(errors.error, group.evidence) > errors.noise.quantile(_LOUD))


def _common_gain(errors: RowErrors, rows: Tensor, rounding: float) -> Tensor | None:
    """Return each point's gain in these rows, with NaN where it has none; or None if none has.

    Rounding has a bias, so a gain needs a minimum size as well as significance.
    """
    middle = median(errors.gain, rows)
    count = rows.sum(dim=0)
    is_clear = (count >= MIN_GROUP) & (middle.abs() > _GAIN_LIMIT * rounding)
    if not is_clear.any():
        return None
    # A few rows can agree by chance, so they scatter no less than the noisy runs do.
    scatter = 1.48 * median((errors.gain - middle).abs(), rows)
    standard_error = 1.25 * scatter.maximum(median(errors.gain_noise, rows)) / count.sqrt()
    least = median(errors.gain_floor, rows).maximum(_GAIN_SIGNIFICANCE * standard_error)
    is_clear &= middle.abs() > least
    return middle.where(is_clear, math.nan) if is_clear.any() else None


def _proven_gain(errors: RowErrors, rows: Tensor, rounding: float) -> Tensor | None:
    """Return the common gain if it stands out in single rows or several requests have it.

    A request that repeats itself repeats its rounding errors, which then look significant.
    """
    gain = _common_gain(errors, rows, rounding)
    if gain is None:
        return None
    is_faint = gain.abs() <= _GAIN_IN_ONE_ROW * median(errors.gain_noise, rows)
    if gain.ndim == 0 and is_faint and gain_is_shared(errors[rows]):
        return gain
    return gain.where(~is_faint, math.nan)


def has_gain(errors: RowErrors, rounding: float) -> bool:
    """Whether the rows of one point have a common gain that rounding does not explain."""
    return _common_gain(errors, ~errors.error.isnan(), rounding) is not None


def gain_is_shared(errors: RowErrors) -> bool:
    """Whether several requests, and most of them, have the gain of the median row."""
    by_request = [median(errors.gain, errors.request == x) for x in errors.request.unique()]
    agrees = torch.stack(by_request) / median(errors.gain) > 0.5
    return len(agrees) >= _SEVERAL and bool(agrees.float().mean() > _MOSTLY)


def is_pure_gain(errors: RowErrors, rounding: float) -> bool:
    """Whether a common factor is most of the error, which no coarser rounding would give."""
    if not has_gain(errors, rounding):
        return False
    return bool(median(median(errors.gain).abs() * errors.size / errors.error) > _MOSTLY)
