"""Tries candidate faults on a probe and keeps those that explain the output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.comparison.errors import energy
from vllm_toy.oracle.attention.diagnosis import fitting
from vllm_toy.oracle.attention.diagnosis.candidates import candidates
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.trial import REMAINING_ENERGY, Trial
from vllm_toy.oracle.finding import Explanation


@dataclass(frozen=True)
class _Scope:
    """The part of a probe that a fault has to explain."""

    probe: Comparison
    cells: Tensor  # [h, r]
    words: str  # Follow "matches within rounding".
    is_known_bug: bool

    @cached_property
    def fitted_trials(self) -> list[Trial]:
        scale = fitting.fit_scale(self.probe, self.cells)
        gain = fitting.fit_gain(self.probe, self.cells)
        fitted = [fault for fault in (scale, gain) if fault is not None]
        return [Trial(fault, self.probe, self.is_known_bug) for fault in fitted]


def explain(probe: Comparison, proven: Tensor, suspects: Sequence[Fault] = ()) -> list[Explanation]:
    """Name the faults that explain the probe, best first.

    `proven`, `[h, r]`, marks cells that are known to be a bug. Without any, a fault has to be
    evidence of a bug by itself. `suspects` are further faults that the caller knows to try.
    """
    is_known_bug = bool(proven.any())
    faults = [*suspects, *candidates(probe.problem, probe.cells.batch)]
    mixed_up_heads = fitting.fit_kv_heads(probe) if is_known_bug else None
    if mixed_up_heads is not None:
        faults.append(mixed_up_heads)
    trials = [Trial(fault, probe, is_known_bug) for fault in faults]
    scopes = _scopes(probe, proven, is_known_bug)

    unwritten = _unwritten(probe, is_known_bug)
    if unwritten is not None:
        # A faulty mask that empties rows also leaves zeros, and says more.
        return [*_matching(trials, scopes[0], tightly=True), unwritten]
    for tightly in (True, False):
        for scope in scopes:
            found = _matching(trials, scope, tightly)
            if not found:  # Fitting is slow, and can mimic a simpler fault.
                found = _matching(scope.fitted_trials, scope, tightly)
            if found:
                return found
    return []


def _scopes(probe: Comparison, proven: Tensor, is_known_bug: bool) -> list[_Scope]:
    """The whole probe, then its parts."""
    scopes = [_Scope(probe, probe.checkable, "", is_known_bug)]
    if len(probe.cells.heads) > 1:
        first_head = probe.checkable.clone()
        first_head[1:] = False
        number = probe.problem.numbering.head + int(probe.cells.heads[0])
        scopes.append(_Scope(probe, first_head, f" in head {number}", is_known_bug))
    if is_known_bug:
        scopes.append(_Scope(probe, proven, " in the wrong rows", is_known_bug))
    return scopes


def _matching(trials: list[Trial], scope: _Scope, tightly: bool) -> list[Explanation]:
    if tightly:
        found = [trial for trial in trials if trial.matches_tightly(scope.cells)]
        opening = f"Matches within rounding{scope.words}"
    else:
        found = [trial for trial in trials if trial.matches_coarsely(scope.cells)]
        opening = f"Matches within coarse rounding{scope.words}"
    # Faults that fit about equally well keep their order.
    found.sort(key=lambda trial: round(math.log2(trial.remaining(scope.cells) + 1e-30)))
    faults = [trial.fault for trial in found]
    return [Explanation(fault.cause, f"{opening} if {fault.condition}.") for fault in faults]


def _unwritten(probe: Comparison, is_known_bug: bool) -> Explanation | None:
    """Explain an output that is right except where it is exactly zero."""
    blank = probe.output == 0
    offending = probe.beyond_tight
    if not blank.any() or not offending.any():
        return None
    filled_in = replace(probe, output=probe.expected.where(blank, probe.output))
    budget = probe.tight[offending]
    before = energy(probe.error[offending], budget)
    after = energy(filled_in.error[offending], budget)
    if after > REMAINING_ENERGY * before or filled_in.beyond_coarse.any():
        return None
    has_blank_rows = blank.all(-1)[offending].any()
    # A few elements of any output are zero by chance.
    if not (is_known_bug or has_blank_rows):
        return None
    part = "rows" if has_blank_rows else "channels"
    evidence = f"The wrong {part} are exactly zero, as if never written."
    return Explanation("output_unwritten", evidence)
