"""Emulates the usual precision shortcuts, to name the one a kernel takes or a fault beneath it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison, distance, squared_error
from vllm_toy.oracle.attention.comparison.scan import places_of_largest
from vllm_toy.oracle.attention.diagnosis.candidates import candidates
from vllm_toy.oracle.attention.diagnosis.fitting import is_lesser_copy
from vllm_toy.oracle.attention.diagnosis.trial import RESCALED_CELLS
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.rounding.emulation import (
    Shortcut,
    shortcut_output,
    shortcut_softmax,
)
from vllm_toy.oracle.attention.visibility import with_run_weighted
from vllm_toy.oracle.causes import Fault, explanations
from vllm_toy.oracle.finding import Explanation

# By how much a shortcut that the kernel takes may raise the squared error of the right cells.
_MAX_WORSENING = 1.5
_KEEP_LOGITS = "Keep the product of Q and K in float32, and scale it there."
_SOFTMAX_ADVICE = (
    "The error is of the size that rounded softmax statistics, truncation or a long "
    "running sum give. Keep the maximum, the sum and the accumulator in float32, add up "
    "in blocks, and round to nearest."
)

_RESIDUAL_ROWS = 8
# Past this error in a logit, rounding alone can all but remove a key.
_MAX_LOGIT_ERROR = 0.25
_MATCHING_SHARE = 0.9
# An error of this many budgets is clearly more than rounding.
_CLEAR = 1.5


class ShortcutMatch(NamedTuple):
    explanation: Explanation
    is_exact: bool  # Emulating the shortcut gives the output within rounding.


def match_shortcut(probe: CellComparison) -> ShortcutMatch:
    """Name the shortcut that lost precision, for errors inside the coarse budget."""
    failing = probe.beyond_tight
    budget = probe.tight[failing]
    errors = {}
    for shortcut in Shortcut:
        emulated = shortcut_output(probe.problem, probe.cells, probe.precision, shortcut)
        errors[shortcut] = distance(probe.output, emulated)
    best = min(Shortcut, key=lambda shortcut: squared_error(errors[shortcut][failing], budget))
    left = errors[best]

    if squared_error(left[failing], budget) < squared_error(probe.error[failing], budget) / 2:
        # The kernel's float32 products differ from ours enough to flip a rare rounding.
        is_exact = bool((left[failing] <= budget).double().mean() >= 0.95)
        # A few wrong cells can match by chance, but then the shortcut spoils the others.
        rest = probe.checkable & ~failing
        emulated_error, plain_error = (
            squared_error(error[rest], probe.tight[rest]) for error in (left, probe.error)
        )
        is_exact &= emulated_error <= _MAX_WORSENING * plain_error
        opening = "Cause" if is_exact else "Cause of most of the error"
        evidence = f"{opening}: {best.describe(probe.precision)}. {_KEEP_LOGITS}"
        return ShortcutMatch(Explanation("logits_low_precision", evidence), is_exact)
    if (probe.coarse_error <= probe.tight + probe.coarse_terms.totals).all():
        return ShortcutMatch(Explanation("softmax_low_precision", _SOFTMAX_ADVICE), is_exact=False)
    dtype = probe.precision.result.name
    evidence = f"The error is of the size that logits in {dtype} give. {_KEEP_LOGITS}"
    return ShortcutMatch(Explanation("logits_low_precision", evidence), is_exact=False)


@dataclass(frozen=True)
class _Residual:
    """The error that remains in a probe once a shortcut, or none, is emulated. Each is `[h, r]`."""

    probe: CellComparison
    shortcut: Shortcut | None
    error: Tensor
    trusted: Tensor  # Cells whose logits are small enough that rounding cannot hide a key.
    excess: Tensor  # The error over its budget, in trusted cells.

    def worst_rows(self) -> "_Residual":
        places = places_of_largest(self.excess.amax(dim=0), _RESIDUAL_ROWS)
        return _Residual(
            probe=self.probe.at_rows(places),
            shortcut=self.shortcut,
            error=self.error[:, places],
            trusted=self.trusted[:, places],
            excess=self.excess[:, places],
        )


def explain_under_shortcut(
    probe: CellComparison, extra_faults: Sequence[Fault[Problem]] = ()
) -> list[Explanation]:
    """Name small faults that match within rounding once a shortcut, or none, is emulated too."""
    if probe.arithmetic.rounds_inputs or not probe.output.isfinite().all():
        return []
    residuals = [_residual(probe, shortcut) for shortcut in (None, *Shortcut)]
    if any(residual.excess.max() <= _CLEAR for residual in residuals):
        return []
    for residual in residuals:
        worst = residual.worst_rows()
        faults = [*extra_faults, *candidates(probe.problem, probe.cells)]
        skipped_key = _fit_skipped_key(worst)
        if skipped_key is not None:
            faults.append(skipped_key)
        found: dict[str, Fault] = {}
        for fault in faults:
            if fault.cause not in found and _explains(fault, worst):
                found[fault.cause] = _with_shortcut(fault, worst)
        if found:
            return explanations(
                [*found.values()], " in the worst rows", tightly=True, has_all_errors=False
            )
    return []


def _emulated_error(probe: CellComparison, shortcut: Shortcut | None) -> Tensor:
    emulated = shortcut_output(probe.problem, probe.cells, probe.precision, shortcut)
    return distance(probe.output, emulated).where(probe.checkable, 0)


def _residual(probe: CellComparison, shortcut: Shortcut | None) -> _Residual:
    error = _emulated_error(probe, shortcut)
    logit_error = probe.precision.result.roundoff * probe.log_sum.abs()
    trusted = probe.checkable & (logit_error < _MAX_LOGIT_ERROR)
    excess = (error / probe.tight).where(trusted, 0)
    return _Residual(probe, shortcut, error, trusted, excess)


def _fit_skipped_key(residual: _Residual) -> Fault[Problem] | None:
    """Fit the one key whose absence best explains the cell with the largest excess."""
    probe = residual.probe
    head, row = divmod(int(residual.excess.argmax()), len(probe.cells.rows))
    chunk = probe.chunk_at(head, row)
    if chunk.num_visible.max() < 2:
        return None
    softmax = shortcut_softmax(chunk, probe.precision, residual.shortcut)
    weights = softmax.weights[0, 0, :, None]
    without_each_key = (softmax.output[0] - weights * chunk.value[0]) / (1 - weights)  # [c, Dv]
    best = int(distance(without_each_key, probe.output[head, row]).argmin())
    key = int(chunk.keys[best])
    if is_lesser_copy(probe, residual.excess, key):
        return None
    faulty = with_run_weighted(probe.problem, key, key + 1, weight=0)
    return Fault("wrong_keys", f"key {key} is skipped", faulty)


def _explains(fault: Fault[Problem], residual: _Residual) -> bool:
    probe = residual.probe
    faulty = probe.against(fault.problem)
    budget = probe.tight
    left = _emulated_error(faulty, residual.shortcut)
    fits = (left <= budget) & faulty.checkable
    improves = (residual.error > _CLEAR * budget) & (left < residual.error / 3)
    # The fault itself must be visible, or it would only stand in for another way of rounding.
    is_visible = distance(faulty.expected, probe.expected) > _CLEAR * budget
    explained = residual.trusted & fits & improves & is_visible
    if explained.any() and (probe.coarse_error <= budget)[explained].all():
        explained &= explained.sum() >= RESCALED_CELLS
    matching = fits | (residual.error <= budget)
    matching_share = float(matching[probe.checkable].double().mean())
    return int(explained.sum()) >= (fault.min_cells or 1) and matching_share >= _MATCHING_SHARE


def _with_shortcut(fault: Fault[Problem], residual: _Residual) -> Fault[Problem]:
    if residual.shortcut is None:
        return fault
    shortcut = residual.shortcut.describe(residual.probe.precision)
    return fault._replace(condition=f"{fault.condition}, and {shortcut}")
