"""Finds the run of keys that each row saw."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import given_bias
from vllm_toy.oracle.attention.diagnosis.fits.terms import KeyTerms
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, Problem

# Misfits that differ by less than this are as good as each other.
TIE = 0.1


class KeyRange(NamedTuple):
    first: Tensor  # [r]: the first key that each row sees
    end: Tensor  # [r]: one past the last

    def at(self, places: Tensor) -> "KeyRange":
        return KeyRange(self.first[places], self.end[places])

    def hold(self, keys: Tensor) -> Tensor:
        """Which of `keys`, `[c]`, each run holds: `[r, c]`."""
        return (keys >= self.first[:, None]) & (keys < self.end[:, None])


def intended_runs(problem: Problem, cells: Cells) -> KeyRange:
    """From the first to the last key that each row should see, in any head."""
    num_keys = problem.num_keys
    hidden = visibility.hidden_and_bias(problem, cells, torch.arange(num_keys)).hidden
    visible = torch.ones(len(cells.rows), num_keys, dtype=torch.uint8)
    if hidden is not None:
        visible &= ~hidden.all(dim=0).cpu()
    return KeyRange(visible.argmax(dim=1), num_keys - visible.flip(1).argmax(dim=1))


def with_runs(problem: Problem, rows: Tensor, intended: KeyRange, runs: KeyRange) -> Problem:
    """`problem`, for `rows` alone, with other runs. The mask still acts within the intended."""

    def mask(cells: Cells, keys: Tensor) -> Tensor:
        places = torch.searchsorted(rows, cells.rows)
        is_intended = intended.at(places).hold(keys).to(problem.device)
        is_seen = runs.at(places).hold(keys).to(problem.device)
        return given_bias(problem, cells, keys).where(is_intended, 0).where(is_seen, -torch.inf)

    return replace(problem.unmasked(), attn_mask=mask)


def misfit_by_first(terms: KeyTerms, end: Tensor) -> Tensor:
    """`[r, S]`: that of each first key, for runs that stop at `end`, `[r]`."""
    keys = torch.arange(terms.logits.shape[-1])
    return terms.misfit(terms.keys.times(keys < end[:, None]).onward())


def misfit_by_last(terms: KeyTerms, first: Tensor) -> Tensor:
    """`[r, S]`: that of each last key, for runs that start at `first`, `[r]`."""
    keys = torch.arange(terms.logits.shape[-1])
    return terms.misfit(terms.keys.times(keys >= first[:, None]).up_to())


def nearest_best(misfit: Tensor, preferred: Tensor) -> Tensor:
    """For each row of `[r, S]`, the best place. Of equals, the nearest to `preferred`, `[r]`."""
    is_good = misfit <= misfit.amin(dim=1, keepdim=True) + TIE
    distance = (torch.arange(misfit.shape[1]) - preferred[:, None]).abs()
    return distance.where(is_good, misfit.shape[1] + 1).argmin(dim=1)


class FittedRuns(NamedTuple):
    runs: KeyRange
    misfit: Tensor  # [r]

    def improved_by(self, other: "FittedRuns") -> "FittedRuns":
        """Each row keeps its run, unless the other is clearly better."""
        is_better = other.misfit < self.misfit - TIE
        first = other.runs.first.where(is_better, self.runs.first)
        end = other.runs.end.where(is_better, self.runs.end)
        return FittedRuns(KeyRange(first, end), other.misfit.where(is_better, self.misfit))


def fit_runs(terms: KeyTerms, intended: KeyRange) -> FittedRuns:
    """Move one end of each run at a time, from the intended run and from the best tile."""

    def best_first(end: Tensor) -> Tensor:
        return nearest_best(misfit_by_first(terms, end), intended.first)

    def with_best_end(first: Tensor) -> FittedRuns:
        misfit = misfit_by_last(terms, first)
        last = nearest_best(misfit, intended.end - 1)
        return FittedRuns(KeyRange(first, last + 1), misfit.gather(1, last[:, None])[:, 0])

    best = with_best_end(intended.first)
    for end in (intended.end, best.runs.end, _best_tile(terms).end):
        best = best.improved_by(with_best_end(best_first(end)))
    return best.improved_by(with_best_end(best_first(best.runs.end)))


def _best_tile(terms: KeyTerms) -> KeyRange:
    """Of the aligned runs of 1, 2, 4 or more keys. It finds a short run far from either end."""
    num_keys = terms.logits.shape[-1]
    tiles = terms.keys
    misfits = []
    firsts = []
    ends = []
    for level in range(num_keys.bit_length()):
        size = 2**level
        first = torch.arange(0, num_keys, size)
        misfits.append(terms.misfit(tiles))
        firsts.append(first)
        ends.append((first + size).clamp(max=num_keys))
        tiles = tiles.in_pairs()
    best = torch.cat(misfits, dim=1).argmin(dim=1)
    return KeyRange(torch.cat(firsts)[best], torch.cat(ends)[best])
