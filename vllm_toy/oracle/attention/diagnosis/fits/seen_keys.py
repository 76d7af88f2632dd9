"""Fits which keys were seen: other runs than those intended, or one run skipped or doubled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault, with_run_weighted
from vllm_toy.oracle.attention.diagnosis.fits.run_rules import (
    RowBounds,
    RunRule,
    first_key_rules,
    last_key_rules,
)
from vllm_toy.oracle.attention.diagnosis.fits.runs import (
    TIE,
    KeyRange,
    fit_runs,
    intended_runs,
    misfit_by_first,
    misfit_by_last,
    nearest_best,
    with_runs,
)
from vllm_toy.oracle.attention.diagnosis.fits.sample import FitSample
from vllm_toy.oracle.attention.diagnosis.fits.terms import (
    KeyTerms,
    affordable,
    is_promising,
    rows_that_fit,
)
from vllm_toy.oracle.attention.diagnosis.wording import run_of_keys
from vllm_toy.oracle.attention.problem import Problem


def fit_seen_runs(sample: FitSample) -> Iterator[Fault]:
    """First by a rule that all rows follow, then row by row."""
    if sample.problem.key_indices is None:
        search = _RunSearch(sample)
        yield from search.by_rule()
        yield from search.row_by_row()


@dataclass(frozen=True)
class _RunSearch:
    sample: FitSample

    @cached_property
    def intended(self) -> KeyRange:
        return intended_runs(self.sample.problem, self.sample.cells)

    @cached_property
    def wrong_places(self) -> Tensor:
        """Where the rows that are outside their budget stand among the sample's."""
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

    def by_rule(self) -> Iterator[Fault]:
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

    def _following(self, rule: RunRule, value: Tensor) -> Fault:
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

    def row_by_row(self) -> Iterator[Fault]:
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
        """What the worst row sees."""
        place = int(self.sample.excess.amax(dim=0).argmax())
        row = self.sample.problem.numbering.row + int(self.sample.cells.rows[place])
        got = run_of_keys(int(seen.first[place]), int(seen.end[place]))
        meant = run_of_keys(int(self.intended.first[place]), int(self.intended.end[place]))
        return f"row {row} sees {got}, not {meant}"


def fit_weighted_run(sample: FitSample) -> Iterator[Fault]:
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
        if first <= last and is_promising(few, float(misfit[0, last])):
            verb = "is" if first == last else "are"
            condition = f"{run_of_keys(int(first), int(last) + 1)} {verb} {what}"
            faulty = with_run_weighted(sample.problem, int(first), int(last) + 1, weight)
            num_fitted = 1 if first == last else 2
            yield Fault("wrong_keys", condition, faulty, min_cells=None, num_fitted=num_fitted)
