"""Hands a verification to the one rule for a run's verdict. It needs neither torch nor vLLM."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace import verdict as rule
from vllm_toy.verification.result import THE_PARTS, Gap, Verification


def results_of(found: Verification) -> rule.Results:
    """Where the parts were out of reach from the start, as on a server, the outputs decide."""
    parts = [part.finding.verdict for part in found.parts]
    if any(gap.what == THE_PARTS and not gap.bars_a_pass for gap in found.unchecked):
        parts = [verdict for verdict in parts if verdict != Verdict.UNCHECKED]
    has_outputs = found.outputs.verdict != Verdict.UNCHECKED
    outputs = [found.outputs.verdict] if has_outputs or not parts else []
    barring = [gap for gap in found.unchecked if gap.bars_a_pass]
    gaps = [rule.Gap(str(gap), may_hide_a_failure=True) for gap in barring if gap.can_be_waived]
    # The others are listed with everything that was left out.
    losses = [f"It did not check {gap}." for gap in barring if not gap.can_be_waived][:1]
    return rule.Results([*outputs, *parts], gaps=gaps, losses=losses, unit="parts")


def concluded(found: Verification) -> Verification:
    return replace(found, verdict=rule.conclude(results_of(found)).verdict)


def with_gaps(found: Verification, gaps: Iterable[Gap]) -> Verification:
    """Those that bar a pass come first."""
    unique = dict.fromkeys([*found.unchecked, *gaps])
    ordered = sorted(unique, key=lambda gap: not gap.bars_a_pass)
    return concluded(replace(found, unchecked=tuple(ordered)))


def nothing_checked(model: str, device: str, dtype: str, why: str) -> Verification:
    outputs = Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {why}.",))
    gaps = (Gap("the whole model", why),)
    return Verification(model, device, dtype, Verdict.UNCHECKED, outputs, unchecked=gaps)


def nothing_answered(model: str, device: str, dtype: str) -> Verification:
    outputs = Finding(Verdict.UNCHECKED, evidence=("No request was answered.",))
    return Verification(model, device, dtype, Verdict.UNCHECKED, outputs)
