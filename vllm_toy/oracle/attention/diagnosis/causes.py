"""Tries candidate faults on a probe and keeps those that explain the output."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.diagnosis import faults, fitting
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.rounding import emulation

# A fault has to remove three quarters of the squared error that it claims to explain.
_REMAINING_ENERGY = 0.25
# Or, under coarse rounding noise, stand this many standard errors clear over this many cells.
_STANDARD_ERRORS = 8
_EFFECTIVE_CELLS = 8


class Explanation(NamedTuple):
    cause: str
    evidence: str


def energy(error: Tensor, budget: Tensor) -> float:
    return float((error / budget).nan_to_num_(0).clamp_(max=1e9).square().sum())


class _Trial:
    """One fault, compared with the output on the probe's cells."""

    def __init__(self, fault: Fault, probe: Comparison) -> None:
        self.fault, self._probe = fault, probe
        # Where the fault leaves a row without keys, any output fits: its error counts as zero.
        self._faulty = dataclasses.replace(probe, problem=fault.problem)

    def remaining(self, scope: Tensor) -> float:
        """The share of the offending cells' squared error that the fault leaves."""
        probe = self._probe
        offending = scope & (probe.error > probe.tight)
        if not (offending & self._faulty.checkable).any():
            return math.inf
        budget = probe.tight[offending]
        return energy(self._faulty.error[offending], budget) / energy(
            probe.error[offending], budget
        )

    def matches_tightly(self, scope: Tensor, certain: bool) -> bool:
        faulty = self._faulty
        if self.remaining(scope) > _REMAINING_ENERGY:
            return False
        if not certain and int((scope & (faulty.num_visible > 1)).sum()) < self.fault.min_cells > 1:
            return False
        return bool((faulty.error <= faulty.tight)[scope].all())

    def matches_coarsely(self, scope: Tensor, certain: bool) -> bool:
        remaining, faulty = self.remaining(scope), self._faulty
        if remaining >= 1:
            return False
        convincing = (certain and remaining <= _REMAINING_ENERGY) or self._stands_out(scope)
        if not convincing or faulty.beyond_coarse[scope].any():
            return False
        # A wrong fault can hide in the coarse budget's allowance for rescaled rows.
        return bool((faulty.error <= 2 * faulty.coarse)[scope].double().mean() > 0.9)

    def _stands_out(self, scope: Tensor) -> bool:
        """Whether the error follows the fault's direction far more than noise would."""
        probe = self._probe
        scope = scope & self._faulty.checkable
        noise = probe.coarse[scope][:, None]
        shift = (self._faulty.expected - probe.expected)[scope] / noise
        strengths = shift.square().sum(-1)
        total = strengths.sum()
        if not total > 0 or total.square() < _EFFECTIVE_CELLS * strengths.square().sum():
            return False

        def alignment(output: Tensor) -> Tensor:
            return ((output - probe.expected)[scope] / noise * shift).sum(-1)

        terms = alignment(probe.output)
        share = terms.sum() / total
        standard_error = (terms - share * strengths).norm() / total
        if not (0.7 < share < 1.3 and share > _STANDARD_ERRORS * standard_error):
            return False
        # Rows with alike logits round alike, which can look systematic.
        emulated = probe.collect(
            lambda b: emulation.coarse_outputs(b, probe.arithmetic, truncating=False)
        )
        return all(abs(alignment(output).sum() / total) < 0.4 for output in emulated)


_Test = Callable[[_Trial, Tensor, bool], bool]


def _unwritten(probe: Comparison, certain: bool) -> Explanation | None:
    blank = probe.output == 0
    without_blanks = dataclasses.replace(probe, output=probe.expected.where(blank, probe.output))
    offending = probe.error > probe.tight
    budget = probe.tight[offending]
    if not blank.any() or not offending.any():
        return None
    if energy(without_blanks.error[offending], budget) > _REMAINING_ENERGY * energy(
        probe.error[offending], budget
    ):
        return None
    # A few elements of any output are zero by chance.
    if without_blanks.beyond_coarse.any() or not (certain or blank.all(-1)[offending].any()):
        return None
    part = "rows" if blank.all(-1)[offending].any() else "channels"
    return Explanation(
        "output_unwritten", f"The wrong {part} are exactly zero, as if never written."
    )


def explain(probe: Comparison, proven: Tensor, suspects: Sequence[Fault] = ()) -> list[Explanation]:
    """Name the faults that explain the probe, best first.

    `proven`, `[h, r]`, marks cells that are known to be a bug. Without any, a fault has to be
    evidence of a bug by itself. `suspects` are further faults that the caller knows to try.
    """
    certain = bool(proven.any())
    fixed = [*suspects, *faults.candidates(probe.problem, probe.cells.batch)]
    if certain and (mixed_up := fitting.fit_kv_heads(probe)) is not None:
        fixed.append(mixed_up)
    trials = [_Trial(fault, probe) for fault in fixed]

    first_head = probe.checkable.clone()
    first_head[1:] = False
    scopes = {"": probe.checkable}
    if len(first_head) > 1:
        scopes[f" in head {probe.problem.numbering.head + int(probe.cells.heads[0])}"] = first_head
    if certain:
        scopes[" in the wrong rows"] = proven

    @functools.cache
    def fitted(place: str) -> list[_Trial]:
        found = (fit(probe, scopes[place]) for fit in (fitting.fit_scale, fitting.fit_gain))
        return [_Trial(fault, probe) for fault in found if fault is not None]

    def matching(group: list[_Trial], test: _Test, place: str) -> list[Explanation]:
        scope = scopes[place]
        found = [trial for trial in group if test(trial, scope, certain)]
        found.sort(key=lambda trial: round(math.log2(trial.remaining(scope) + 1e-30)))
        budget = "rounding" if test is _Trial.matches_tightly else "coarse rounding"
        return [
            Explanation(t.fault.cause, f"Matches within {budget}{place} if {t.fault.condition}.")
            for t in found
        ]

    if (blank := _unwritten(probe, certain)) is not None:
        # A faulty mask that empties rows also leaves zeros, and says more.
        return [*matching(trials, _Trial.matches_tightly, ""), blank]
    for test, place in itertools.product((_Trial.matches_tightly, _Trial.matches_coarsely), scopes):
        # Fitting is slow, and can mimic a simpler fault.
        if found := matching(trials, test, place) or matching(fitted(place), test, place):
            return found
    return []
