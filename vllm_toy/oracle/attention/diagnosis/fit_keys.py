"""Fits which keys each row saw: another run than the intended one, or a run skipped or doubled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention import visibility
from vllm_toy.oracle.attention.diagnosis.fitting import (
    FitSample,
    KeyTerms,
    affordable,
    is_lesser_copy,
    is_promising,
    rows_that_fit,
)
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.visibility import KeyRange, given_bias, with_run_weighted
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.wording import run_of_keys

# Misfits that differ by less than this are as good as each other.
TIE = 0.1

_BLOCK_SIZES = torch.tensor([256, 128, 64, 32, 16, 8, 4])


def fit_seen_runs(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit each row's run of keys: first by a rule that all rows follow, then row by row."""
    if sample.problem.key_indices is None:
        search = _RunSearch(sample)
        yield from search.by_rule()
        yield from search.row_by_row()


def fit_weighted_run(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit one run of keys that every row skips, or counts twice."""
    few = affordable(sample, sample.problem)
    terms = KeyTerms.of(few, sample.problem)
    whole = terms.keys.total()
    keys = torch.arange(sample.problem.num_keys)

    for weight, what in ((0, "skipped"), (2, "counted twice")):
        change = weight - 1
        # The run grows both ways from the one key that explains most.
        seed = terms.misfit(whole.plus(terms.keys, change)).sum(dim=0).argmin()
        first = seed
        last = seed
        for _ in range(2):
            ending = terms.keys.times(keys <= last).onward()
            misfit = terms.misfit(whole.plus(ending, change)).sum(dim=0, keepdim=True)
            first = nearest_best(misfit, seed[None])[0]
            starting = terms.keys.times(keys >= first).up_to()
            misfit = terms.misfit(whole.plus(starting, change)).sum(dim=0, keepdim=True)
            last = nearest_best(misfit, seed[None])[0]
            if first == last:
                break
        if first == last and is_lesser_copy(few.probe, few.excess, int(first)):
            continue
        if first <= last and is_promising(few, float(misfit[0, last])):
            verb = "is" if first == last else "are"
            condition = f"{run_of_keys(int(first), int(last) + 1)} {verb} {what}"
            faulty = with_run_weighted(sample.problem, int(first), int(last) + 1, weight)
            num_fitted = 1 if first == last else 2
            yield Fault("wrong_keys", condition, faulty, min_cells=None, num_fitted=num_fitted)


class RowBounds(NamedTuple):
    """Each row's position and intended run of keys. All are `[r, 1]`."""

    position: Tensor
    first: Tensor  # Of the intended run.
    end: Tensor

    @classmethod
    def of(cls, problem: Problem, rows: Tensor, intended: KeyRange) -> "RowBounds":
        positions = rows + problem.query_offset
        return cls(positions[:, None], intended.first[:, None], intended.end[:, None])


class RunRule(NamedTuple):
    """A rule by which a faulty kernel may pick each row's run of keys, with one value to fit."""

    words: str  # With {} for the value.
    values: Tensor  # [n]: those to try, the likeliest first
    bound: Callable[
        [RowBounds, Tensor], Tensor
    ]  # The bound, [r, n], that each value gives each row.
    moves_first: bool  # Otherwise it moves the end.
    # A rule that can give a row any run says nothing unless several rows follow it.
    min_rows: int = 3
    cause: str = "wrong_keys"


def _down(x: Tensor, step: Tensor) -> Tensor:
    return x // step * step


def _up(x: Tensor, step: Tensor) -> Tensor:
    return -(-x // step) * step


def first_key_rules(problem: Problem) -> Iterator[RunRule]:
    sizes = torch.arange(1, problem.num_keys + 1)

    def rule(words: str, values: Tensor, bound: Callable[[RowBounds, Tensor], Tensor]) -> RunRule:
        return RunRule(words, values, bound, moves_first=True, min_rows=3 if values is sizes else 1)

    def chunk_start(rows: RowBounds, size: Tensor) -> Tensor:
        return _down(rows.position, size)

    if problem.window is not None:
        words = "keys are seen in chunks of {}, not in a sliding window"
        yield rule(words, torch.tensor([problem.window]), chunk_start)
    words = "the keys that a row sees start on a block of {}"
    yield rule(f"{words}, rounded down", _BLOCK_SIZES, lambda rows, n: _down(rows.first, n))
    yield rule(f"{words}, rounded up", _BLOCK_SIZES, lambda rows, n: _up(rows.first, n))
    yield rule("the window is {}", sizes, lambda rows, n: rows.position - n + 1)
    yield rule("the keys before key {} are missed", sizes, lambda rows, n: rows.first.maximum(n))
    yield rule("keys are seen in chunks of {}", sizes, chunk_start)


def last_key_rules(problem: Problem, first_wrong_position: int) -> Iterator[RunRule]:
    keys = torch.arange(problem.num_keys)
    sizes = keys + 1

    def rule(words: str, values: Tensor, bound: Callable[[RowBounds, Tensor], Tensor]) -> RunRule:
        min_rows = 1 if values is _BLOCK_SIZES else 3
        return RunRule(words, values, bound, moves_first=False, min_rows=min_rows)

    def see_ahead(rows: RowBounds, last: Tensor) -> Tensor:
        return rows.end.maximum(last + 1).where(rows.position >= first_wrong_position, rows.end)

    words = "the keys that a row sees end on a block of {}"
    yield rule(f"{words}, rounded up", _BLOCK_SIZES, lambda rows, n: _up(rows.end, n))
    yield rule(f"{words}, rounded down", _BLOCK_SIZES, lambda rows, n: _down(rows.end, n))
    yield rule("the keys from key {} on are missed", sizes, lambda rows, n: rows.end.minimum(n))

    is_triangle = problem.is_causal and problem.window is None
    shifts = torch.stack([sizes, -sizes], dim=1).flatten()
    shifted = rule("the last key of each row is off by {:+}", shifts, lambda rows, n: rows.end + n)
    yield shifted._replace(cause="causal_misaligned" if is_triangle else "wrong_keys")
    yield rule(
        "some rows see ahead to key {}, as image tokens that see each other do", keys, see_ahead
    )


@dataclass(frozen=True)
class _RunSearch:
    """Searches for the runs of keys that a sample's rows saw."""

    sample: FitSample

    @cached_property
    def intended(self) -> KeyRange:
        return intended_runs(self.sample.problem, self.sample.cells)

    @cached_property
    def wrong_places(self) -> Tensor:
        """The indices, among the sample's rows, of those outside their budget."""
        return (self.sample.excess > 1).any(dim=0).nonzero().flatten().cpu()

    @cached_property
    def opened(self) -> Problem:
        """The problem in which every row also sees the keys around its run."""
        first = torch.zeros_like(self.intended.first)
        return self._with_runs(KeyRange(first, first + self.sample.problem.num_keys))

    @cached_property
    def few(self) -> FitSample:
        return affordable(self.sample, self.sample.problem)

    @cached_property
    def few_intended(self) -> KeyRange:
        return self.intended.at(torch.searchsorted(self.sample.cells.rows, self.few.cells.rows))

    @cached_property
    def terms(self) -> KeyTerms:
        return KeyTerms.of(self.few, self.opened)

    def by_rule(self) -> Iterator[Fault[Problem]]:
        problem = self.sample.problem
        num_keys = problem.num_keys
        rows = RowBounds.of(problem, self.few.cells.rows, self.few_intended)
        by_first = misfit_by_first(self.terms, self.few_intended.end)
        by_last = misfit_by_last(self.terms, self.few_intended.first)
        first_wrong = int(self.sample.cells.rows[self.wrong_places[0]]) + problem.query_offset

        fits = []
        for rule in (*first_key_rules(problem), *last_key_rules(problem, first_wrong)):
            if len(self.wrong_places) < rule.min_rows:
                continue
            bounds = rule.bound(rows, rule.values)
            if rule.moves_first:
                misfit = by_first.gather(1, bounds.clamp(0, num_keys - 1)).sum(dim=0)
            else:
                misfit = by_last.gather(1, (bounds - 1).clamp(0, num_keys - 1)).sum(dim=0)
            best = int((misfit <= misfit.min() + TIE).byte().argmax())
            fits.append((float(misfit[best]), rule, rule.values[best]))

        lowest = min(total for total, _, _ in fits)
        for total, rule, value in fits:
            if total <= lowest + TIE and is_promising(self.few, total):
                yield self._following(rule, value)

    def _following(self, rule: RunRule, value: Tensor) -> Fault[Problem]:
        problem = self.sample.problem
        rows = RowBounds.of(problem, self.sample.cells.rows, self.intended)
        bound = rule.bound(rows, value[None])[:, 0].clamp(0, problem.num_keys)
        seen = (
            KeyRange(bound, self.intended.end)
            if rule.moves_first
            else KeyRange(self.intended.first, bound)
        )
        condition = f"{rule.words.format(int(value))}: {self._example(seen)}"
        return Fault(rule.cause, condition, self._with_runs(seen), min_cells=None, num_fitted=1)

    def row_by_row(self) -> Iterator[Fault[Problem]]:
        fitted = fit_runs(self.terms, self.few_intended)
        if not is_promising(self.few, float(fitted.misfit.sum())):
            return
        seen = KeyRange(self.intended.first.clone(), self.intended.end.clone())
        heads = torch.isin(self.sample.cells.heads, self.few.cells.heads).nonzero().flatten()
        for places in self.wrong_places.split(rows_that_fit(self.opened, len(heads))):
            terms = KeyTerms.of(self.sample.at(heads, places), self.opened)
            part = fit_runs(terms, self.intended.at(places)).runs
            seen.first[places] = part.first
            seen.end[places] = part.end

        condition = self._example(seen)
        if len(self.wrong_places) > 1:
            condition += ", and other rows see the wrong run of keys too"
        num_moved = int((seen.first != self.intended.first).sum())
        num_moved += int((seen.end != self.intended.end).sum())
        yield Fault(
            "wrong_keys", condition, self._with_runs(seen), min_cells=None, num_fitted=num_moved
        )

    def _with_runs(self, seen: KeyRange) -> Problem:
        return with_runs(self.sample.problem, self.sample.cells.rows, self.intended, seen)

    def _example(self, seen: KeyRange) -> str:
        """Describe the keys that the worst row sees."""
        place = int(self.sample.excess.amax(dim=0).argmax())
        row = self.sample.problem.numbering.row + int(self.sample.cells.rows[place])
        got = run_of_keys(int(seen.first[place]), int(seen.end[place]))
        meant = run_of_keys(int(self.intended.first[place]), int(self.intended.end[place]))
        return f"row {row} sees {got}, not {meant}"


def intended_runs(problem: Problem, cells: Cells) -> KeyRange:
    """Each row's run from the first to the last key that it should see, in any head."""
    num_keys = problem.num_keys
    hidden = visibility.hidden_and_bias(problem, cells, torch.arange(num_keys)).hidden
    visible = torch.ones(len(cells.rows), num_keys, dtype=torch.uint8)
    if hidden is not None:
        visible &= ~hidden.all(dim=0).cpu()
    return KeyRange(visible.argmax(dim=1), num_keys - visible.flip(1).argmax(dim=1))


def with_runs(problem: Problem, rows: Tensor, intended: KeyRange, runs: KeyRange) -> Problem:
    """A copy of `problem` in which `rows` see `runs`. Its mask still acts inside `intended`."""

    def mask(cells: Cells, keys: Tensor) -> Tensor:
        places = torch.searchsorted(rows, cells.rows)
        is_intended = intended.at(places).hold(keys).to(problem.device)
        is_seen = runs.at(places).hold(keys).to(problem.device)
        return given_bias(problem, cells, keys).where(is_intended, 0).where(is_seen, -torch.inf)

    return replace(problem.unmasked(), attn_mask=mask)


def misfit_by_first(terms: KeyTerms, end: Tensor) -> Tensor:
    """The misfit, `[r, S]`, of starting at each key, for runs that stop at `end`, `[r]`."""
    keys = torch.arange(terms.logits.shape[-1])
    return terms.misfit(terms.keys.times(keys < end[:, None]).onward())


def misfit_by_last(terms: KeyTerms, first: Tensor) -> Tensor:
    """The misfit, `[r, S]`, of ending on each key, for runs that start at `first`, `[r]`."""
    keys = torch.arange(terms.logits.shape[-1])
    return terms.misfit(terms.keys.times(keys >= first[:, None]).up_to())


def nearest_best(misfit: Tensor, preferred: Tensor) -> Tensor:
    """The best key for each row of `misfit`, `[r, S]`. Ties go to the nearest to `preferred`."""
    is_good = misfit <= misfit.amin(dim=1, keepdim=True) + TIE
    distance = (torch.arange(misfit.shape[1]) - preferred[:, None]).abs()
    return distance.where(is_good, misfit.shape[1] + 1).argmin(dim=1)


class FittedRuns(NamedTuple):
    runs: KeyRange
    misfit: Tensor  # [r]

    def improved_by(self, other: "FittedRuns") -> "FittedRuns":
        """Take the other's run in each row where it fits clearly better."""
        is_better = other.misfit < self.misfit - TIE
        first = other.runs.first.where(is_better, self.runs.first)
        end = other.runs.end.where(is_better, self.runs.end)
        return FittedRuns(KeyRange(first, end), other.misfit.where(is_better, self.misfit))


def fit_runs(terms: KeyTerms, intended: KeyRange) -> FittedRuns:
    """Fit each row's run, one end at a time, starting from the intended run and the best tile."""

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
    """The best aligned run of 1, 2, 4 or more keys, which finds a short run far from either end."""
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
