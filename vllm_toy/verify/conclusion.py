"""Hands a verification to the one rule for a run's verdict. It needs neither torch nor vLLM."""

from dataclasses import replace

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace import verdict as rule
from vllm_toy.verify.result import Gap, Verification


def results_of(found: Verification) -> rule.Results:
    """Where no part could be checked, as on a compiled engine, the outputs alone decide."""
    parts = [part.finding.verdict for part in found.parts]
    if all(verdict == Verdict.UNCHECKED for verdict in parts):
        parts = []
    has_outputs = found.outputs.verdict != Verdict.UNCHECKED
    outputs = [found.outputs.verdict] if has_outputs or not parts else []
    gaps = [rule.Gap(str(gap), gap.bars_a_pass) for gap in found.unchecked]
    return rule.Results([*outputs, *parts], gaps=gaps, unit="parts")


def concluded(found: Verification) -> Verification:
    return replace(found, verdict=rule.conclude(results_of(found)).verdict)


def nothing_checked(model: str, device: str, dtype: str, why: str) -> Verification:
    outputs = Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {why}.",))
    gaps = (Gap("the whole model", why),)
    return Verification(model, device, dtype, Verdict.UNCHECKED, outputs, unchecked=gaps)
