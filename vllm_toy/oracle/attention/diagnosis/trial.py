"""Decides whether one fault explains a probe's output."""

import math

from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.errors import distance, squared_error
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.significance import CoarseNoise
from vllm_toy.oracle.attention.rounding import emulation

# A fault has to remove three quarters of the squared error that it claims to explain.
MAX_REMAINING_ERROR = 0.25
# Or, under coarse rounding noise, stand this many standard errors clear over this many cells.
_STANDARD_ERRORS = 8
_EFFECTIVE_CELLS = 8
# By how many roundoffs a kernel shrinks its rows if it truncates the weights and the output.
_TRUNCATION = 2
# Rounded statistics rescale each row at random, so errors that are only that have to match in
# this many cells.
RESCALED_CELLS = 8


class FaultTrial:
    """One fault, compared with the output. Each `scope`, `[h, r]`, marks the cells that count."""

    def __init__(
        self, fault: Fault, probe: CellComparison, noise: CoarseNoise, is_known_bug: bool
    ) -> None:
        self.fault = fault
        self._probe = probe
        self._noise = noise
        self._is_known_bug = is_known_bug
        # Where the fault leaves a row without keys, any output fits: its error counts as zero.
        self._faulty = probe.against(fault.problem)

    @property
    def moves(self) -> Tensor:
        """The cells, `[h, r]`, that the fault takes out of their budget."""
        return distance(self._faulty.expected, self._probe.expected) > self._probe.tight

    def remaining(self, scope: Tensor) -> float:
        """The share of the offending cells' squared error that the fault leaves."""
        failing = scope & self._probe.beyond_tight
        if not (failing & self._faulty.checkable).any():
            return math.inf
        budget = self._probe.tight[failing]
        before = squared_error(self._probe.error[failing], budget)
        after = squared_error(self._faulty.error[failing], budget)
        return after / before

    def matches_tightly(self, scope: Tensor) -> bool:
        faulty = self._faulty
        if self.remaining(scope) > MAX_REMAINING_ERROR:
            return False
        if not (faulty.error <= faulty.tight)[scope].all():
            return False
        return self._is_known_bug or self._has_enough_cells(scope) or self._exceeds_noise(scope)

    def matches_coarsely(self, scope: Tensor) -> bool:
        faulty = self._faulty
        remaining = self.remaining(scope)
        if remaining >= 1:
            return False
        removes_most = self._is_known_bug and remaining <= MAX_REMAINING_ERROR
        if not (removes_most or self._is_aligned(scope) or self._exceeds_noise(scope)):
            return False
        if faulty.beyond_coarse[scope].any():
            return False
        # A wrong fault can hide in the coarse budget's allowance for rescaled rows.
        is_close = faulty.error <= 2 * faulty.coarse
        return bool(is_close[scope].double().mean() > 0.9)

    def _has_enough_cells(self, scope: Tensor) -> bool:
        needed = self.fault.min_cells
        if needed is None:
            return False
        probe = self._probe
        if (probe.coarse_error <= probe.tight)[scope].all():
            return int((scope & probe.beyond_tight).sum()) >= max(needed, RESCALED_CELLS)
        return needed == 1 or int((scope & (self._faulty.num_visible > 1)).sum()) >= needed

    def _exceeds_noise(self, scope: Tensor) -> bool:
        faulty = self._faulty
        return self._noise.cannot_mimic(self.fault, faulty.expected, scope & faulty.checkable)

    def _is_aligned(self, scope: Tensor) -> bool:
        """Whether the error follows the fault's direction far more than noise would."""
        if not self.fault.is_simple:  # It can follow the noise itself.
            return False
        probe = self._probe
        scope = scope & self._faulty.checkable
        noise = probe.coarse[scope][:, None]
        shift = (self._faulty.expected - probe.expected)[scope] / noise
        strengths = shift.square().sum(-1)
        total = strengths.sum()
        if not total > 0 or total.square() < _EFFECTIVE_CELLS * strengths.square().sum():
            return False

        def alignment(output: Tensor) -> Tensor:
            error = (output - probe.expected)[scope] / noise
            return (error * shift).sum(-1)

        terms = alignment(probe.output)
        share = terms.sum() / total
        standard_error = (terms - share * strengths).norm() / total
        # Truncation shrinks all rows alike, and a small fault can point the same way.
        shrunk = probe.expected * (1 - _TRUNCATION * probe.precision.result.roundoff)
        beyond_truncation = share - (alignment(shrunk).sum() / total).clamp(min=0)
        if not (0.7 < share < 1.3 and beyond_truncation > _STANDARD_ERRORS * standard_error):
            return False
        # Rows with alike logits round alike, which can look systematic.
        emulated = emulation.coarse_outputs(
            probe.problem, probe.cells, probe.precision, truncating=False
        )
        return all(abs(alignment(output).sum() / total) < 0.4 for output in emulated)
