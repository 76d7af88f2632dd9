"""Measures each row of a comparison: its error, its gain, and the noise that rounding gives it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.modules.replay import Comparison
from vllm_toy.reference import routing
from vllm_toy.reference.noise import Roundings, least_noise

_TINY = torch.finfo(torch.float32).tiny
_WIDEST_NOISE = 0.5  # Of a row's size. With more noise than this, even a row of zeros would pass.
_MEAN_OVER_MEDIAN = 1.3  # Turns the median size of single normal draws into that of several's.
_ORIGIN = ("request", "position", "is_decode", "rank")


@dataclass(frozen=True)
class RowErrors:
    """Measures are `[rows]` at one point, or `[rows, points]`. Errors and sizes are norms."""

    error: Tensor  # Infinite where the device's row is not finite, and NaN where not judged.
    unexplained: Tensor  # What is left of the error, given other routings within rounding.
    reach: Tensor  # The most that one of those routings moved the row.
    noise: Tensor
    size: Tensor  # Of the reference's row.
    gain: Tensor  # The error's share along the reference's row.
    gain_noise: Tensor
    gain_floor: Tensor  # A gain up to this can be the noise's own, in every row alike.
    max_abs_error: Tensor
    is_tied: Tensor  # Within rounding, a router could have chosen otherwise.
    # These four say where a row is from, and are always `[rows]`.
    request: Tensor
    position: Tensor
    is_decode: Tensor
    rank: Tensor
    # For each point, the typical noise relative to a row's size, if earlier rows have shown it.
    known_noise: Tensor | None = None

    def __len__(self) -> int:
        return len(self.error)

    def __getitem__(self, rows: Tensor) -> "RowErrors":
        return self._mapped(lambda name, x: x[rows])

    def at(self, place: int) -> "RowErrors":
        """Return the errors at one of the points."""
        known = None if self.known_noise is None else self.known_noise[place]
        return replace(
            self._mapped(lambda _, x: x[:, place] if x.ndim > 1 else x), known_noise=known
        )

    @classmethod
    def joined(cls, pieces: Sequence["RowErrors"]) -> "RowErrors":
        if len(pieces) == 1:
            return pieces[0]
        return pieces[-1]._mapped(lambda name, _: torch.cat([getattr(x, name) for x in pieces]))

    def _mapped(self, change: Callable[[str, Tensor], Tensor]) -> "RowErrors":
        by_row = {name: change(name, x) for name, x in vars(self).items() if name != "known_noise"}
        return RowErrors(**by_row, known_noise=self.known_noise)

    def with_rows(self, rows: Tensor, new: "RowErrors") -> "RowErrors":
        """Return these errors with `new` measures in the masked rows, which keep their origin."""

        def change(name: str, x: Tensor) -> Tensor:
            return x if name in _ORIGIN else x.index_put((rows,), getattr(new, name))

        return self._mapped(change)

    def with_noise_of(self, probed: "RowErrors", grows_with_size: bool) -> "RowErrors":
        """Give every row the noise of a median row among `probed`, which had a noisy run.

        A row's own noise can only widen its budget, so a row that passes with this needs no run.
        """
        if not len(probed):
            return self
        typical = probed.typical_noise() * self.size if grows_with_size else median(probed.noise)
        return replace(
            self,
            noise=typical.expand_as(self.noise),
            gain_noise=(_MEAN_OVER_MEDIAN * median(probed.gain_noise)).expand_as(self.noise),
            gain_floor=median(probed.gain_floor).expand_as(self.noise),
        )

    def judged(self) -> "RowErrors":
        """Return the rows that are judged, of one point."""
        is_judged = ~self.error.isnan()
        return self if is_judged.all() else self[is_judged]

    def relative_error(self) -> Tensor:
        return self.error / self.size.clamp(min=_TINY)

    def relative_noise(self) -> Tensor:
        return self.noise / self.size.clamp(min=_TINY)

    def typical_noise(self) -> Tensor:
        """Return for each point the noise of a median row, relative to its size."""
        return median(self.relative_noise()) if self.known_noise is None else self.known_noise

    def budget(self) -> Tensor:
        """Return the noise that each row is allowed.

        A few runs can make a row look quiet by chance, so none counts as quieter than most.
        """
        typical = self.typical_noise() * self.size
        noise = self.noise.where(~self.is_tied, self.noise.minimum(routing.TIED_NOISE * typical))
        return torch.maximum(noise, typical).clamp(min=_TINY)

    def ratio(self) -> Tensor:
        return self.error / self.budget()

    def could_fail(self) -> Tensor:
        """Return for each point whether its noise leaves room for an error to show."""
        return self.typical_noise() < _WIDEST_NOISE

    def without_gain(self) -> tuple[float, Tensor]:
        """Return the median row's gain, and what is left of each row's error beside it."""
        common = median(self.gain)
        along = (self.gain * self.size).square() - ((self.gain - common) * self.size).square()
        return float(common), (self.error.square() - along).clamp(min=0).sqrt()

    def phases(self) -> Iterator[Tensor]:
        """Yield a mask for the rows of each rank in each phase."""
        for rank in self.rank.unique():
            for is_decode in self.is_decode.unique():
                yield (self.rank == rank) & (self.is_decode == is_decode)

    def requests_in(self, phase: Tensor) -> Iterator[Tensor]:
        for request in self.request[phase].unique():
            yield phase & (self.request == request)


def median(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the median over the rows that are not NaN and lie in `mask`. Without any it is NaN."""
    if not len(x):
        return x.new_full(x.shape[1:], math.nan)
    return (x if mask is None else x.where(mask, math.nan)).nanmedian(dim=0).values


def measure(comparison: Comparison, roundings: Roundings, request: int = 0) -> list[RowErrors]:
    """Return for each rank the errors at one point, with NaN in the rows that are not judged."""
    ranks = comparison.observed.by_rank
    return [measure_all([comparison], roundings, request, rank).at(0) for rank in ranks]


def measure_all(
    comparisons: Sequence[Comparison], roundings: Roundings, request: int = 0, rank: int = 0
) -> RowErrors:
    """Return one rank's errors as `[rows, points]`. All comparisons have the same rows.

    A live pass has hundreds of points, so whatever can be is computed for all of them at once.
    """
    error, gain, max_abs_error = map(
        _across, zip(*(_off(x, rank) for x in comparisons), strict=True)
    )
    size = _across(x.size for x in comparisons)
    is_judged = _across(x.observed.is_judged for x in comparisons) & size.isfinite()
    size = size.where(is_judged, math.nan)
    error = error.nan_to_num(math.inf, math.inf).where(is_judged, math.nan)
    spread = _root_mean_square([x.deviations for x in comparisons], size)
    # Some roundings are no op's, so the noisy runs lack them.
    noise = torch.maximum(spread, least_noise(roundings.of_ops, size))

    # Float8 weights are rounded once for all rows, which can look like a gain.
    relative_noise = (noise / size).nan_to_num(0.0, 0.0)
    gain_floor = relative_noise * roundings.has_float8
    unexplained = error.clone()
    reach = torch.zeros_like(error)
    is_tied = torch.zeros_like(is_judged)
    for place, comparison in enumerate(comparisons):
        if not roundings.has_float8 and not comparison.is_forced:
            gain_floor[:, place] = comparison.view.gain_floor(relative_noise[:, place])
        if comparison.nearest:
            rerouted = _rerouted(comparison, rank, error[:, place])
            unexplained[:, place], reach[:, place], is_tied[:, place] = rerouted

    positions = comparisons[0].positions
    return RowErrors(
        error=error,
        unexplained=unexplained,
        reach=reach,
        noise=noise,
        size=size,
        gain=gain.nan_to_num(0.0).where(is_judged, math.nan),
        gain_noise=_root_mean_square([x.noisy_gains for x in comparisons], size),
        gain_floor=gain_floor,
        max_abs_error=max_abs_error.nan_to_num(math.inf, math.inf),
        is_tied=is_tied,
        request=torch.full_like(positions, request),
        position=positions,
        is_decode=comparisons[0].is_decode,
        rank=torch.full_like(positions, rank),
    )


def _across(by_point: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(by_point), dim=-1)


def _off(comparison: Comparison, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's error, its gain, and its largest single error."""
    difference = comparison.observed.by_rank[rank] - comparison.expected
    gain = comparison.view.gains(difference, comparison.expected, comparison.size)
    return vector_norm(difference, dim=1), gain, difference.abs().amax(dim=1)


def _root_mean_square(by_point: Sequence[list[Tensor]], like: Tensor) -> Tensor:
    """Reduce over the noisy runs. Without any, the result is zero."""
    if not by_point[0]:
        return torch.zeros_like(like)
    by_run = _across(map(torch.stack, by_point))
    return by_run.square().mean(dim=0).sqrt().nan_to_num(0.0, 0.0)


def _rerouted(comparison: Comparison, rank: int, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the error that no other routing explains, how far one moves a row, and the ties."""
    rivals = routing.rivals_of(comparison.choices, comparison.positions)
    is_tied = rivals > 0
    reach = torch.zeros_like(error)
    if comparison.detours:
        moves = [*comparison.detours, *(x * is_tied for x in comparison.deviations)]
        reach = torch.stack(moves).nan_to_num(0.0, 0.0).amax(dim=0)
    nearest = comparison.nearest[rank].where(is_tied, error)
    is_only_rival = (rivals == 1) & (not comparison.mixes_rows)
    return routing.unexplained(error, nearest, reach, is_only_rival), reach, is_tied
