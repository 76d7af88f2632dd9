"""Turns what an engine held at a module's edge into the tensor that transformers has there.

An engine may leave three things to the code that follows a module: the sum over ranks, the
addition of the residual, and a table's scale. The next part is judged on the reading that is
chosen, so a wrong choice cannot hide a fault.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Ranks that differ by more than this many roundings hold different values.
_SAME = 3.0
# Of a row's norm. Shares of a sum differ by more, and copies with a small fault by less.
_UNRELATED = 0.5


class Reading(NamedTuple):
    over_ranks: bool
    with_residual: bool
    scale: float


class Held(NamedTuple):
    """By rank, each `[rows, width]`."""

    hidden: Sequence[Tensor]
    residual: Sequence[Tensor] | None

    def read(self, reading: Reading) -> list[Tensor]:
        """By rank, or one tensor if they are summed."""
        by_rank = list(self.hidden)
        if reading.over_ranks:
            by_rank = [torch.stack(by_rank).sum(dim=0)]
        if reading.with_residual and self.residual is not None:
            by_rank = [x + other for x, other in zip(by_rank, self.residual, strict=False)]
        return by_rank if reading.scale == 1 else [reading.scale * x for x in by_rank]

    def likeliest(
        self, expected: Tensor, scale: float, is_reduced: Callable[[], bool | None]
    ) -> Reading:
        """`scale` is the one that transformers applies inside the module.

        `is_reduced` says whether the engine goes on to sum the ranks, if that shows. If it does
        not, an all-reduce is missing, and to sum them here would move the blame to the next part.
        """
        first, *others = self.hidden
        # If all ranks hold the same tensor, the all-reduce has happened, so do not sum them again.
        is_summed = any(not torch.equal(other, first) for other in others) and is_reduced()
        sums = {False} if is_summed is False else {False, True}
        if is_summed and differing_rows(self.hidden, _UNRELATED / _SAME).float().mean() > 0.5:
            sums = {True}  # Even if the sum is so wrong that one share comes closer.
        residuals = {False, self.residual is not None}
        options = itertools.product(sorted(sums), sorted(residuals), sorted({1.0, scale}))
        readings = [Reading(*option) for option in options]
        if len(readings) == 1 or not expected.isfinite().any():
            return readings[-1]

        def errors_of(reading: Reading) -> Tensor:
            """`[rows]`, of the rank that fits best."""
            by_rank = [(x - expected).norm(dim=1) for x in self.read(reading)]
            return min(by_rank, key=lambda errors: float(errors.nanmedian().nan_to_num(torch.inf)))

        errors = torch.stack([errors_of(reading) for reading in readings])
        # Rows whose residual is zero fit two sums alike, and may be most.
        is_telling = errors.amax(dim=0) != errors.amin(dim=0)
        medians = errors.where(is_telling, torch.nan).nanmedian(dim=1).values
        return readings[int(medians.nan_to_num(torch.inf).argmin())]


def differing_rows(by_rank: Sequence[Tensor], rounding: float) -> Tensor:
    """`[rows]`: those in which some rank differs from the first by more than rounding."""
    first, *others = by_rank
    differs = torch.zeros(len(first), dtype=torch.bool)
    for other in others:
        differs |= (other - first).norm(dim=1) > _SAME * rounding * first.norm(dim=1)
    return differs


def ranks_agree_next(
    later: Iterable[str],
    norms: Collection[str],
    read: Callable[[str, str], Sequence[Tensor] | None],
    rounding: float,
) -> bool | None:
    """Whether the ranks hold the same rows at the next place where they all need the whole sum.

    That is a norm's output, or another part's input. `later` are the engine's parts that run next,
    and `read` gives the tensors of a part's slot by rank, if it has them. None if none has.
    """
    for path in later:
        by_rank = read(path, "output" if path in norms else "input")
        if by_rank is not None:
            return bool(differing_rows(by_rank, rounding).float().mean() < 0.5)
    return None
