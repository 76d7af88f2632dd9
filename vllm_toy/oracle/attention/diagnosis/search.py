"""Tries the candidate and fitted faults on a probe, and ranks those that explain its output."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison, squared_error
from vllm_toy.oracle.attention.diagnosis.candidates import candidates
from vllm_toy.oracle.attention.diagnosis.fit_keys import fit_seen_runs, fit_weighted_run
from vllm_toy.oracle.attention.diagnosis.fit_parameters import (
    fit_alibi,
    fit_empty_slots,
    fit_gain,
    fit_kv_heads,
    fit_kv_scales,
    fit_scale,
    fit_sinks,
)
from vllm_toy.oracle.attention.diagnosis.fit_splits import (
    fit_any_merge,
    fit_known_merge,
    fit_split_merge,
)
from vllm_toy.oracle.attention.diagnosis.fit_storage import fit_blocks, fit_extent
from vllm_toy.oracle.attention.diagnosis.fitting import FitSample
from vllm_toy.oracle.attention.diagnosis.trial import MAX_REMAINING_ERROR, CoarseNoise, FaultTrial
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.causes import Fault, explanations
from vllm_toy.oracle.finding import Explanation

_OTHER_KEYS = (
    "mask_dropped",
    "mask_inverted",
    "causal_dropped",
    "causal_spurious",
    "causal_misaligned",
    "window_dropped",
    "window_off_by_one",
    "kv_history",
    "wrong_keys",
)

# With more wrong cells than this, two unrelated faults do not give the same output.
_FEW_CELLS = 32
# Each fitted value, up to this many, has to halve the squared error to rank as high.
_MAX_PENALTY = 4
_WRONG_ROWS = " in the wrong rows"


class Fitter(NamedTuple):
    """A function that fits faults to an output, simplest first, and when it is worth running."""

    faults: Callable[[FitSample], Iterator[Fault[Problem]]]
    # Causes that are special cases of this fit. Once one matches, the fit only restates it.
    restates: tuple[str, ...] = ()
    is_search: bool = False  # Over all keys, which is slow.


FITS = (
    Fitter(fit_kv_scales, restates=("kv_scale",)),
    Fitter(fit_scale),
    Fitter(fit_sinks, restates=("sinks_dropped",)),
    Fitter(fit_alibi, restates=("alibi_dropped",)),
    Fitter(fit_extent, restates=("kv_history", "wrong_keys"), is_search=True),
    Fitter(fit_blocks, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_empty_slots, restates=_OTHER_KEYS),
    Fitter(fit_seen_runs, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_weighted_run, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_split_merge, restates=_OTHER_KEYS, is_search=True),
    Fitter(fit_gain, restates=("kv_scale", "sinks_dropped", "sinks_wrong", "wrong_keys")),
)
# In a few cells, these fits can give the same output as some run of keys.
ALTERNATIVES_TO_A_RUN = (Fitter(fit_scale), Fitter(fit_known_merge, is_search=True))
# These fits mimic many simpler faults, so they run only if nothing else matches anywhere.
LAST_RESORTS = (Fitter(fit_any_merge, is_search=True),)


def search_faults(
    probe: CellComparison, proven: Tensor, extra_faults: Sequence[Fault[Problem]] = ()
) -> list[Explanation]:
    """Name the faults that explain the probe, best first.

    `proven`, `[h, r]`, marks cells that are known to be a bug. Without any, a fault has to be
    evidence of a bug by itself. `extra_faults` are tried before the known candidates.
    """
    is_known_bug = bool(proven.any())
    faults = [*extra_faults, *candidates(probe.problem, probe.cells)]
    mixed_up_heads = fit_kv_heads(probe) if is_known_bug else None
    if mixed_up_heads is not None:
        faults.append(mixed_up_heads)
    noise = CoarseNoise(probe)
    listed = [FaultTrial(fault, probe, noise, is_known_bug) for fault in faults]
    scopes = [
        _Scope(FitSample(probe, cells), where, noise, is_known_bug)
        for where, cells in _parts(probe, proven).items()
    ]

    unwritten = _unwritten(probe, is_known_bug)
    if unwritten is not None:
        # A faulty mask that empties rows also leaves zeros, and says more.
        whole = scopes[0]
        return [*whole.explanations(whole.matching(listed, tightly=True), tightly=True), unwritten]
    # A head that holds only part of the bug is matched by chance too easily, so it comes last.
    covering = [scope for scope in scopes if not (proven & ~scope.sample.scope).any()]
    partial = [scope for scope in scopes if scope not in covering]
    found = _first_match(covering, listed, FITS) or _first_match(partial, listed, FITS)
    if not found and is_known_bug:
        found = _first_match(scopes, [], LAST_RESORTS)
    return found


class _Scope:
    """The cells of a probe that a fault has to explain."""

    def __init__(
        self, sample: FitSample, where: str, noise: CoarseNoise, is_known_bug: bool
    ) -> None:
        self.sample = sample
        self.where = where  # Follows "Cause".
        self._noise = noise
        self._is_known_bug = is_known_bug
        self._fitted: dict[Fitter, Iterator[FaultTrial]] = {}

    @property
    def has_all_errors(self) -> bool:
        return not (self.sample.probe.beyond_tight & ~self.sample.scope).any()

    @property
    def _is_worth_a_search(self) -> bool:
        return self._is_known_bug or self._noise.leaves_a_cell_unexplained

    def moved_by(self, trial: FaultTrial) -> "_Scope":
        """The rows of this scope that the trial's fault moves past their budget."""
        cells = self.sample.scope
        in_moved_rows = cells & (cells & trial.moves).any(dim=0)
        sample = FitSample(self.sample.probe, in_moved_rows)
        return _Scope(sample, _WRONG_ROWS, self._noise, self._is_known_bug)

    def matching(self, trials: Iterable[FaultTrial], tightly: bool) -> Iterator[FaultTrial]:
        cells = self.sample.scope
        for trial in trials:
            if trial.matches_tightly(cells) if tightly else trial.matches_coarsely(cells):
                yield trial

    def with_fitted(
        self, listed: Iterable[FaultTrial], fits: Iterable[Fitter], tightly: bool
    ) -> list[FaultTrial]:
        """The `listed` faults that match, and the simplest matching fault of each fitter."""
        found = list(self.matching(listed, tightly))
        sample = self.sample
        num_wrong = int((sample.excess > 1).sum())
        if not num_wrong or not sample.probe.output[sample.scope].isfinite().all():
            return found
        for fit in fits:
            restated = [trial for trial in found if trial.fault.cause in fit.restates]
            is_settled = bool(restated or (found and fit.is_search and num_wrong > _FEW_CELLS))
            if (tightly and is_settled) or (fit.is_search and not self._is_worth_a_search):
                continue
            trial = next(self.matching(self._trials_of(fit), tightly), None)
            if trial is not None and all(self.rank(trial) < self.rank(t) for t in restated):
                found.append(trial)
        return found

    def explanations(
        self,
        found: Iterable[FaultTrial],
        tightly: bool,
        alternatives: Iterable[Fault[Problem]] = (),
    ) -> list[Explanation]:
        """Word the faults that were `found`, best first, and then the matching `alternatives`."""
        faults = self.in_order(found)
        named = {fault.cause for fault in faults}
        faults += [alternative for alternative in alternatives if alternative.cause not in named]
        return explanations(faults, self.where, tightly, self.has_all_errors)

    def in_order(self, found: Iterable[FaultTrial]) -> list[Fault[Problem]]:
        """Sort faults, best first. Those that fit about equally well keep their order."""
        return [trial.fault for trial in sorted(found, key=self.rank)]

    def rank(self, trial: FaultTrial) -> int:
        """The log2 of the share of error that a fault leaves, plus 1 for each fitted value."""
        halvings = round(math.log2(trial.remaining(self.sample.scope) + 1e-30))
        return halvings + min(trial.fault.num_fitted, _MAX_PENALTY)

    def _trials_of(self, fit: Fitter) -> Iterator[FaultTrial]:
        """A fitter's faults as trials. Each is fitted once, when it is first asked for."""
        if fit not in self._fitted:
            sample = self.sample
            if not fit.is_search:  # A search thins the rows itself.
                # A fault that may be rounding needs every row to show.
                sample = sample.few_rows if self._is_known_bug else sample.trimmed
            faults = fit.faults(sample)
            probe = self.sample.probe
            self._fitted[fit] = (
                FaultTrial(f, probe, self._noise, self._is_known_bug) for f in faults
            )
        self._fitted[fit], trials = itertools.tee(self._fitted[fit])
        return trials


def _first_match(
    scopes: list[_Scope], listed: list[FaultTrial], fits: Sequence[Fitter]
) -> list[Explanation]:
    """Explain the first scope in which a fault matches, trying tight matches before coarse ones."""
    for tightly, scope in itertools.product((True, False), scopes):
        found = scope.with_fitted(listed, fits, tightly)
        if not found:
            continue
        if all(_is_picked_run(trial) for trial in found):
            # A run of keys also fits other faults that strike only some rows.
            wrong_rows = scope.moved_by(min(found, key=scope.rank))
            named = wrong_rows.in_order(wrong_rows.matching(listed, tightly))
            fitted = wrong_rows.in_order(wrong_rows.with_fitted([], ALTERNATIVES_TO_A_RUN, tightly))
            if named or fitted:
                faults = [*named, *scope.in_order(found), *fitted]
                return explanations(faults, wrong_rows.where, tightly, scope.has_all_errors)
        if _has_simple(found):
            return scope.explanations(found, tightly)
        # A value for each head also fits a simple fault in one head, or in a coarse kernel.
        for part in scopes[1:]:
            simpler = part.with_fitted(listed, fits, tightly) if part.has_all_errors else []
            if _has_simple(simpler):
                return part.explanations(simpler, tightly, alternatives=scope.in_order(found))
        alternatives = list(scope.matching(listed, tightly=False))
        return scope.explanations(found + alternatives, tightly and not alternatives)
    return []


def _is_picked_run(trial: FaultTrial) -> bool:
    return trial.fault.cause == "wrong_keys" and trial.fault.min_cells is None


def _has_simple(trials: list[FaultTrial]) -> bool:
    return any(trial.fault.is_simple for trial in trials)


def _parts(probe: CellComparison, proven: Tensor) -> dict[str, Tensor]:
    """The scopes to try, `[h, r]`, by the words for each: all cells, one head, the proven cells."""
    parts = {"": probe.checkable}
    first_head = probe.checkable.clone()
    first_head[1:] = False
    number = probe.problem.numbering.head + int(probe.cells.heads[0])
    for where, cells in {f" in head {number}": first_head, _WRONG_ROWS: proven}.items():
        if cells.any() and not any(cells.equal(other) for other in parts.values()):
            parts[where] = cells
    return parts


def _unwritten(probe: CellComparison, is_known_bug: bool) -> Explanation | None:
    """Explain an output that is right except where it is exactly zero."""
    blank = probe.output == 0
    failing = probe.beyond_tight
    if not blank.any() or not failing.any():
        return None
    filled_in = replace(probe, output=probe.expected.where(blank, probe.output))
    budget = probe.tight[failing]
    before = squared_error(probe.error[failing], budget)
    after = squared_error(filled_in.error[failing], budget)
    if after > MAX_REMAINING_ERROR * before or filled_in.beyond_coarse.any():
        return None
    has_blank_rows = blank.all(-1)[failing].any()
    # A few elements of any output are zero by chance.
    if not (is_known_bug or has_blank_rows):
        return None
    part = "rows" if has_blank_rows else "channels"
    evidence = f"The wrong {part} are exactly zero, as if never written."
    return Explanation("output_unwritten", evidence)
