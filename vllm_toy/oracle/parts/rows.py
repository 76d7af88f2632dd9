"""Each row's error against its noise, and the rule that tells rounding from a fault."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# docs/method.md says how these were set. The first three are multiples of the noise.
ROW_LIMIT = 5.0  # For one row.
_REQUEST_LIMIT = 2.2  # For the median of a request's rows in one phase.
_PHASE_LIMIT = 1.7  # For the median of all rows in one phase.
_GAIN_LIMIT = 4.0  # In roundings. One rounded constant is a gain of up to 2.4.
_GAIN_SIGNIFICANCE = 6.0  # In standard errors.
_GAIN_IN_ONE_ROW = 4.0
_SEVERAL = 4
_MOSTLY = 0.6
MIN_GROUP = 8
_LARGE_GROUP = 32


@dataclass(frozen=True)
class Rows:
    """Every field is `[n]`. Errors and sizes are norms."""

    error: Tensor  # Infinite where the device's row is not finite.
    noise: Tensor
    size: Tensor  # Of the reference's row.
    gain: Tensor  # The error's share along the reference's row.
    gain_noise: Tensor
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

    def ratio(self) -> Tensor:
        """A few runs can make a row look quiet by chance, so none counts as quieter than most."""
        tiny = torch.finfo(torch.float32).tiny
        typical = (self.noise / self.size.clamp(min=tiny)).median()
        return self.error / torch.maximum(self.noise, typical * self.size).clamp(min=tiny)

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
    excused: Tensor  # Far off, but another routing within rounding may explain it.

    @property
    def wrong(self) -> Tensor:
        return self.alone | self.together


def has_gain(gains: Tensor, rounding: float) -> bool:
    """Rounding has a bias, so a gain needs a minimum size as well as significance."""
    if len(gains) < MIN_GROUP:
        return False
    middle = gains.median()
    deviation = 1.48 * (gains - middle).abs().median()
    standard_error = 1.25 * float(deviation) / math.sqrt(len(gains))
    return bool(middle.abs() > max(_GAIN_LIMIT * rounding, _GAIN_SIGNIFICANCE * standard_error))


def shows_gain(rows: Rows, rounding: float) -> bool:
    """A request that repeats itself repeats its rounding errors, which then look significant.

    So the gain must stand out in single rows, or be there in several requests.
    """
    if not has_gain(rows.gain, rounding):
        return False
    middle = rows.gain.median()
    if middle.abs() > _GAIN_IN_ONE_ROW * rows.gain_noise.median():
        return True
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
        test(phase, _PHASE_LIMIT if phase.sum() >= _LARGE_GROUP else _REQUEST_LIMIT)
        for request in rows.requests_in(phase & ~rows.is_tied):
            test(request, _REQUEST_LIMIT)
    excused = is_far & rows.is_tied & rows.error.isfinite()
    return Suspects(is_far & ~excused, together, excused)


def is_pure_gain(rows: Rows, rounding: float) -> bool:
    """Whether a common factor is most of the error, which no coarser rounding would give."""
    if not has_gain(rows.gain, rounding):
        return False
    share = rows.gain.median().abs() * rows.size / rows.error
    return bool(share.median() > _MOSTLY)
