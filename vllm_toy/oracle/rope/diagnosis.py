"""Step 4, only on failure: lost precision or a bug, and which."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16
from vllm_toy.oracle.rope.comparison import RopeComparison
from vllm_toy.oracle.rope.exact import Rotation, RoundedParts
from vllm_toy.oracle.rope.faults import Fault, candidates
from vllm_toy.oracle.rope.fitting import measure_angles
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.oracle.rope.table_faults import fitted_table_faults, listed_table_faults

_TRUNCATION = Explanation(
    "rope_low_precision",
    "The error is of the size that truncation gives. Rotate in float32 and round once.",
)
# A wrong table has to divide the squared error by this. Some table always lowers it a little.
_LEAST_IMPROVEMENT = 4.0


def diagnose(comparison: RopeComparison, spec: RopeSpec) -> Diagnosis:
    diagnosis = _diagnose(comparison, spec)
    if len(diagnosis.causes) == 1:
        return diagnosis
    # Several causes give this output, so none is stated firmly.
    openings = itertools.chain(["Possible cause: "], itertools.repeat("Or, with the same output: "))
    explanations = [
        Explanation(cause, evidence.replace("Cause: ", opening, 1))
        for (cause, evidence), opening in zip(diagnosis.explanations, openings, strict=False)
    ]
    return Diagnosis(diagnosis.verdict, explanations)


def _diagnose(comparison: RopeComparison, spec: RopeSpec) -> Diagnosis:
    measured = measure_angles(comparison)
    bugs = list(_bugs(comparison))
    bugs += _decisive(comparison, listed_table_faults(measured, spec))
    rounded = _rounded_angles(comparison)
    if bugs and rounded is not None:
        return Diagnosis(Verdict.BUG, [*bugs, *rounded.explanations])
    if bugs:
        return Diagnosis(Verdict.BUG, bugs)
    if rounded is not None:
        return rounded
    for faults in fitted_table_faults(measured, spec):
        explanations = _decisive(comparison, faults)
        if explanations:
            return Diagnosis(Verdict.BUG, explanations)
    if comparison.is_within_coarse_budget:
        return Diagnosis(Verdict.PRECISION_LOSS, [_TRUNCATION])
    return Diagnosis(Verdict.BUG, [NO_KNOWN_FAULT])


def _matches(comparison: RopeComparison, other: Rotation) -> bool:
    """Whether `other` brings the wrong rows inside their budget."""
    wrong = comparison.ratio > 1
    return bool(comparison.against(other).ratio[wrong].max() <= 1)


def _decisive(comparison: RopeComparison, faults: Iterable[Fault]) -> list[Explanation]:
    """Those of `faults` that explain all rows of the wrong heads, and far better than no fault."""
    rows = comparison.in_wrong_heads
    error = comparison.error[rows].square().sum()
    explanations = []
    for fault in faults:
        other = comparison.against(fault.rotation)
        is_far_better = _LEAST_IMPROVEMENT * other.error[rows].square().sum() < error
        if is_far_better and other.ratio[rows].max() <= 1:
            explanations.append(_explanation(fault))
    return explanations


def _explanation(fault: Fault) -> Explanation:
    return Explanation(fault.cause, f"Cause: {fault.condition}.")


def _bugs(comparison: RopeComparison) -> Iterator[Explanation]:
    for fault in candidates(comparison.rotation):
        if _matches(comparison, fault.rotation):
            yield _explanation(fault)
    wrong_rows = comparison.after[comparison.ratio > 1]
    if not wrong_rows.any():
        yield Explanation("rope_missing", "The wrong rows are zero, as from a table never filled.")
    if not wrong_rows.isfinite().all():
        evidence = "The output holds NaN or infinity where the input is finite."
        yield Explanation("non_finite", evidence)


def _rounded_angles(comparison: RopeComparison) -> Diagnosis | None:
    """The first way of computing the angles in half precision that matches."""
    rotation = comparison.rotation
    for precision in (BFLOAT16, FLOAT16):
        everything = RoundedParts(precision, positions=True, frequencies=True, angles=True)
        ways = {
            "positions, frequencies and angles": everything,
            "angles": RoundedParts(precision, angles=True),
            "frequencies": RoundedParts(precision, frequencies=True),
            "positions": RoundedParts(precision, positions=True),
        }
        for words, parts in ways.items():
            if _matches(comparison, replace(rotation, rounded=parts)):
                return _judge_rounding(rotation, parts, words)
    return None


def _judge_rounding(rotation: Rotation, parts: RoundedParts, words: str) -> Diagnosis:
    holds_positions = torch.equal(parts.precision.round(rotation.positions), rotation.positions)
    merges_positions = (parts.positions or parts.angles) and not holds_positions
    evidence = f"Cause: {words} are rounded to {parts.precision.name}"
    if merges_positions:
        evidence += ", which cannot tell neighbouring positions apart"
    evidence += ". Compute the angles in float32."
    verdict = Verdict.BUG if merges_positions else Verdict.PRECISION_LOSS
    return Diagnosis(verdict, [Explanation("rope_low_precision", evidence)])
