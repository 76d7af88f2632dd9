"""Each row's error against its noise, and the rule that tells rounding from a fault."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.reference.routing import TIED_NOISE

# docs/method.md says how these were set. The first four are multiples of the noise.
ROW_LIMIT = 5.0  # For one row.
_REQUEST_LIMIT = 2.2  # For the median of a request's rows in one phase.
PHASE_LIMIT = 1.7  # For the median of all rows in one phase.
STILL_OFF = 1.4  # For rows that are suspect only together with others.
_GAIN_LIMIT = 4.0  # In roundings. One rounded constant is a gain of up to 2.4.
_GAIN_SIGNIFICANCE = 6.0  # In standard errors.
_GAIN_IN_ONE_ROW = 4.0
_SEVERAL = 4
_MOSTLY = 0.6
MIN_GROUP = 8
_TINY = torch.finfo(torch.float32).tiny
_LARGE_GROUP = 32
# Of a row's size. With more noise than this, even a row of zeros would pass.
WIDEST_NOISE = 0.5


@dataclass(frozen=True)
class Rows:
    """Every field is `[n]`. Errors and sizes are norms."""

    error: Tensor  # Infinite where the device's row is not finite.
    unexplained: Tensor  # What is left of the error, given other routings within rounding.
    reach: Tensor  # The most that one of those routings moved the row.
    noise: Tensor
    size: Tensor  # Of the reference's row.
    gain: Tensor  # The error's share along the reference's row.
    gain_noise: Tensor
    gain_floor: Tensor  # A gain up to this can be the noise's own, in every row alike.
    max_abs_error: Tensor
    is_tied: Tensor  # Within rounding, a router could have chosen otherwise.
    request: Tensor
    position: Tensor
    is_decode: Tensor
    rank: Tensor

    def __len__(self) -> int:
        return len(self.error)

    def __getitem__(self, which: Tensor) -> "Rows":
        return Rows(**{name: x[which] for name, x in vars(self).items()})

    @classmethod
    def joined(cls, pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: torch.cat([getattr(x, name) for x in pieces]) for name in names})

    def typical_noise(self) -> float:
        """Relative to a row's size."""
        return float((self.noise / self.size.clamp(min=_TINY)).median())

    def budget(self) -> Tensor:
        """A few runs can make a row look quiet by chance, so none counts as quieter than most."""
        typical = self.typical_noise() * self.size
        noise = self.noise.where(~self.is_tied, self.noise.minimum(TIED_NOISE * typical))
        return torch.maximum(noise, typical).clamp(min=_TINY)

    def ratio(self) -> Tensor:
        return self.error / self.budget()

    def could_fail(self) -> bool:
        return self.typical_noise() < WIDEST_NOISE

    def phases(self) -> Iterator[Tensor]:
        """The rows of each rank in each phase, as masks."""
        for rank in self.rank.unique():
            for is_decode in self.is_decode.unique():
                yield (self.rank == rank) & (self.is_decode == is_decode)

    def requests_in(self, phase: Tensor) -> Iterator[Tensor]:
        for request in self.request[phase].unique():
            yield phase & (self.request == request)


class Suspects(NamedTuple):
    """Masks over rows."""

    alone: Tensor  # Each is far off. A row that is merely sensitive can look like this.
    together: Tensor  # Too many are off, or off in the same direction.
    excused: Tensor  # Far off, but another routing within rounding explains it.

    @property
    def wrong(self) -> Tensor:
        return self.alone | self.together


def has_gain(rows: Rows, rounding: float) -> bool:
    """Rounding has a bias, so a gain needs a minimum size as well as significance."""
    gains = rows.gain
    if len(gains) < MIN_GROUP:
        return False
    middle = gains.median()
    # A few rows can agree by chance, so they scatter no less than the noisy runs do.
    deviation = (1.48 * (gains - middle).abs().median()).maximum(rows.gain_noise.median())
    standard_error = 1.25 * float(deviation) / math.sqrt(len(gains))
    least = max(_GAIN_LIMIT * rounding, float(rows.gain_floor.median()))
    return bool(middle.abs() > max(least, _GAIN_SIGNIFICANCE * standard_error))


def shows_gain(rows: Rows, rounding: float) -> bool:
    """A request that repeats itself repeats its rounding errors, which then look significant.

    So the gain must stand out in single rows, or be there in several requests.
    """
    if not has_gain(rows, rounding):
        return False
    stands_out = rows.gain.median().abs() > _GAIN_IN_ONE_ROW * rows.gain_noise.median()
    return bool(stands_out) or gain_is_shared(rows)


def gain_is_shared(rows: Rows) -> bool:
    """Whether several requests, and most of them, have the gain of the median row."""
    middle = rows.gain.median()
    by_request = torch.stack([rows.gain[rows.request == x].median() for x in rows.request.unique()])
    agrees = by_request / middle > 0.5
    return len(agrees) >= _SEVERAL and bool(agrees.float().mean() > _MOSTLY)


def find_suspects(rows: Rows, rounding: float) -> Suspects:
    ratio = rows.ratio()
    is_far = ratio > ROW_LIMIT
    together = torch.zeros_like(is_far)

    def test(group: Tensor, limit: float) -> None:
        untied = group & ~rows.is_tied
        # Where nearly every row is tied, most of them still take the same route.
        group = untied if untied.sum() >= MIN_GROUP else group
        if group.sum() < MIN_GROUP:
            return
        if ratio[group].median() > limit or shows_gain(rows[group], rounding):
            together[group] = True

    for phase in rows.phases():
        test(phase, PHASE_LIMIT if phase.sum() >= _LARGE_GROUP else _REQUEST_LIMIT)
        for request in rows.requests_in(phase & ~rows.is_tied):
            test(request, _REQUEST_LIMIT)
    excused = is_far & (rows.unexplained / rows.budget() <= ROW_LIMIT)
    return Suspects(is_far & ~excused, together, excused)


def is_pure_gain(rows: Rows, rounding: float) -> bool:
    """Whether a common factor is most of the error, which no coarser rounding would give."""
    if not has_gain(rows, rounding):
        return False
    share = rows.gain.median().abs() * rows.size / rows.error
    return bool(share.median() > _MOSTLY)
