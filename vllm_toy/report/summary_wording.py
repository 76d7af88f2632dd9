"""The sentences of a trace's report, for the terminal and the page."""

from collections import Counter

from vllm_toy.oracle.finding import HEALTH, Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.report import wording
from vllm_toy.trace.schema import SKIP_REASONS
from vllm_toy.trace.summary import LayerSummary, Summary


def headline(summary: Summary, verdict: Verdict) -> str:
    if verdict == Verdict.ROUNDING:
        return _passing_headline(summary)
    unknown = wording.unknown_op_headline(summary.unknown_ops, verdict)
    if verdict == Verdict.UNCHECKED:
        return unknown or "Nothing was checked, so this is not a pass."
    what = wording.failure_in_words(verdict)
    failing = summary.layers_with(verdict)
    if not failing:
        lost = f"{what}: counted, but its record did not reach the disk. See the server's log."
        return unknown or lost
    first, *others = failing
    text = f"{what} in {first.layer.name} ({first.causes[0]})"
    if others:
        text += f", and in {len(others)} more of {len(summary.layers)} layers"
    return f"{text}."


def _passing_headline(summary: Summary) -> str:
    text = f"All {summary.checks:,} checks are within what rounding explains"
    unhealthy = summary.first_unhealthy
    if unhealthy is not None:
        text += f", but the model looks unhealthy from {unhealthy.layer.name} on"
    skipped = sum(summary.status.skipped.values())
    if skipped:
        text += f". Another {skipped:,} were planned and not made"
    return f"{text}."


def advice(summary: Summary, verdict: Verdict) -> str:
    if verdict == Verdict.ROUNDING:
        return _passing_advice(summary)
    failing = [layer for layer in summary.layers_with(verdict) if layer.failures]
    if failing:
        return _first_steps(failing[0])
    if wording.unknown_op_headline(summary.unknown_ops, verdict):
        return wording.UNKNOWN_OP_ADVICE
    if verdict == Verdict.UNCHECKED:
        return "Send a request, or see below why the layers cannot be checked."
    return "Read the server's log."


def _passing_advice(summary: Summary) -> str:
    unhealthy = summary.first_unhealthy
    if unhealthy is None:
        return wording.NOTHING_TO_FIX
    symptom = HEALTH[unhealthy.health[0]]
    return f"The kernels are right. Look at what feeds {unhealthy.layer.name}: {symptom}"


def _first_steps(failing: LayerSummary) -> str:
    record = failing.failures[0].example
    steps = [f"Start with {failing.layer.name}.", *record.finding.evidence[:1]]
    if record.case:
        steps.append(f"Reproduce it without the model: {wording.reproduction(record)}")
    return " ".join(steps)


def coverage(summary: Summary) -> str:
    covered = summary.coverage
    phases = ", ".join(sorted(covered.phases, reverse=True)) or "no phase"
    inner_ops = [
        f"with {op.label}" if op.name in covered.inner_ops else f"without {op.label}"
        for op in OPS.values()
        if not op.is_layer_output
    ]
    return (
        f"Checked: {covered.layers_checked} of {covered.layers} layers "
        f"and {covered.heads_checked:,} of {covered.heads:,} heads, "
        f"in {summary.checks:,} checks ({phases}; {', '.join(inner_ops)})."
    )


def health(layer: LayerSummary) -> list[str]:
    return [f"{flag}: {HEALTH[flag]}" for flag in layer.health]


def caveats(summary: Summary) -> list[str]:
    """What was not checked, or not fully, and what is amiss besides the verdict."""
    return [
        *_layer_caveats(summary),
        *_check_caveats(summary),
        *wording.unknown_op_caveats(summary.unknown_ops),
    ]


def _layer_caveats(summary: Summary) -> list[str]:
    layers: Counter[str] = Counter()
    for each in summary.layers:
        if each.layer.unchecked:
            layers[f"unchecked, because {each.layer.unchecked}"] += 1
        else:
            layers.update(each.layer.notes)
            layers["unchecked, because no row has been checked yet"] += not each.checks
        layers.update(health(each))
    for design, count in summary.designs.items():
        layers[f"by design, {design}; the checks allow for it"] = count
    return [f"{_layers(count)}: {text}" for text, count in layers.items() if count]


def _layers(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"


def _check_caveats(summary: Summary) -> list[str]:
    status = summary.status
    skipped = {
        f"Checks not made, because {SKIP_REASONS.get(reason, reason)}": count
        for reason, count in status.skipped.items()
    }
    totals = {
        "Checks that took earlier keys from the cache, and so trust it": summary.checks_from_cache,
        **skipped,
        "Checks in which no row could be judged": summary.checks_without_rows,
        "Checks dropped because the queue was full": status.dropped,
        "Findings lost to the size cap or a disk error": status.unrecorded,
        "Errors in shadow mode itself, which the server's log describes": status.errors,
    }
    return [f"{text}: {count:,}" for text, count in totals.items() if count]
