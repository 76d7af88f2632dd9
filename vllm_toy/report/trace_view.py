"""The sentences of a trace's report, for the terminal and the page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vllm_toy.oracle.finding import HEALTH, Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.report import part_wording, reach_wording, wording
from vllm_toy.report.view import Statement
from vllm_toy.results.report import ExitCode, Outcome
from vllm_toy.results.summary import LayerSummary, OneRequest, Summary
from vllm_toy.results.totals import FailureGroup
from vllm_toy.results.whole_model import PartSummary
from vllm_toy.trace.parts import PartFailure
from vllm_toy.trace.schema import REFUSALS, SKIP_REASONS, Ask, Record, Status

_OUT_OF_SCOPE = (
    "Not checked: anything but {ops}, such as weights, projections, norms, MLPs and logits."
)
_HOW_TO_ASK = (
    'A request asks for a full check with "vllm_xargs": {"vllm_toy_check": 1}, '
    "if --toy-shadow-requests allows that."
)


class Advice(NamedTuple):
    text: str
    commands: Sequence[wording.Command] = ()


def statement(summary: Summary, outcome: Outcome) -> Statement:
    finding = _finding(summary, outcome.verdict)
    covered = _all_covered(summary)
    if summary.newest is not None:
        finding += _in_which_start(summary, outcome.verdict)
        covered = (
            f"Over all starts. {covered} The newest start alone. {_all_covered(summary.newest)}"
        )
    covered = " ".join([covered, *reach_wording.sentences(summary.current.reach)])
    if summary.request is not None:
        ids = summary.request.ids
        opening = f"Request {ids.wanted}." if ids.found else f"No check of request {ids.wanted}."
        finding = f"{opening} {finding}".strip()
    return Statement(outcome, finding, covered, _left_out(summary))


def _all_covered(summary: Summary) -> str:
    return f"{_covered(summary)} {part_wording.covered(summary.whole_model)}"


def _in_which_start(summary: Summary, verdict: Verdict) -> str:
    newest = summary.current
    if verdict in (Verdict.ROUNDING, Verdict.UNCHECKED) or newest.verdict == verdict:
        return ""
    return f" That is from an earlier start; the newest start's own verdict is {newest.verdict}."


def earlier_start(
    summary: Summary,
    owner: LayerSummary | PartSummary,
    failure: FailureGroup[Record] | FailureGroup[PartFailure],
) -> list[str]:
    """A line to show with a failure that the newest start does not have."""
    is_earlier = summary.is_from_an_earlier_start(owner, failure)
    return ["Found by an earlier start, and not by the newest."] if is_earlier else []


def _finding(summary: Summary, verdict: Verdict) -> str:
    if verdict == Verdict.ROUNDING:
        return _passing_headline(summary.current, bool(summary.gaps))
    unknown = wording.unknown_op_headline(summary.unknown_ops, verdict)
    if verdict == Verdict.UNCHECKED:
        return unknown or ""
    what = wording.failure_in_words(verdict)
    failing = summary.layers_with(verdict)
    parts = part_wording.finding(summary.whole_model, verdict)
    first_part = f" The first wrong part is {parts}." if parts else ""
    if not failing:
        if parts:
            return f"{what} in the whole model.{first_part}"
        lost = f"{what}: counted, but its record did not reach the disk. See the server's log."
        return unknown or lost
    first, *others = failing
    text = f"{what} in {first.layer.name} ({first.causes[0]})"
    if others:
        text += f", and in {len(others)} more of {len(summary.layers)} layers"
    return f"{text}.{first_part}"


def _passing_headline(summary: Summary, has_gaps: bool) -> str:
    whole = summary.whole_model
    checks = "The one check is" if summary.checks == 1 else f"All {summary.checks:,} checks are"
    text = f"{checks} within what rounding explains"
    covered = summary.coverage
    if covered.layers_checked < covered.layers:
        text += f", in {covered.layers_checked} of {covered.layers} layers"
    unhealthy = summary.first_unhealthy
    if unhealthy is not None:
        text += f", but the model looks unhealthy from {unhealthy.layer.name} on"
    if whole.unchecked:
        text += ". Only attention was checked"
    else:
        subject = part_wording.subject(whole)
        parts = f"{whole.parts_checked:,} of the {subject}'s {len(whole.parts):,} parts"
        tokens = wording.counted(whole.tokens, "token")
        text += f". So are {parts}, on {tokens}"
        if not summary.checks:
            text = f"{parts} are within what rounding explains, on {tokens}"
    skipped = sum(summary.status.skipped.values())
    if skipped:
        text += f". Another {skipped:,} were planned and not made"
    if summary.status.paused:
        text += ". Shadow mode is paused"
    if has_gaps:
        text += ". Parts of the trace are missing"
    return f"{text}."


def advice(summary: Summary, outcome: Outcome) -> Advice:
    verdict = outcome.verdict
    if verdict == Verdict.ROUNDING:
        return Advice(_passing_advice(summary))
    failing = [layer for layer in summary.layers_with(verdict) if layer.failures]
    if failing:
        return _first_steps(failing[0])
    parts = [part for part in summary.whole_model.parts_with(verdict) if part.failures]
    if parts:
        evidence = parts[0].failures[0].example.finding.evidence[:1]
        verify = "vllm-toy verify, with the server's flags, examines it and saves a case."
        return Advice(" ".join([f"Start with {parts[0].name}.", *evidence, verify]))
    if wording.unknown_op_headline(summary.unknown_ops, verdict):
        return Advice(wording.UNKNOWN_OP_ADVICE)
    if outcome.exit_code == ExitCode.UNCHECKED:
        return Advice(_unchecked_advice(summary))
    return Advice("Read the server's log.")


def _unchecked_advice(summary: Summary) -> str:
    if summary.losses or summary.current.losses:
        return "Something that was to be checked is missing. The verdict says what, and why."
    if summary.request is not None:
        return _HOW_TO_ASK
    if any(each.layer.unchecked for each in summary.layers):
        return "See why layers cannot be checked. --min-coverage sets how many have to be."
    return "Send more requests, or raise --toy-shadow-budget. The list says what was left out."


def _passing_advice(summary: Summary) -> str:
    unhealthy = summary.first_unhealthy
    if unhealthy is None:
        return wording.NOTHING_TO_FIX
    symptom = HEALTH[unhealthy.health[0]]
    return f"The kernels are right. Look at what feeds {unhealthy.layer.name}: {symptom}"


def _first_steps(failing: LayerSummary) -> Advice:
    record = failing.failures[0].example
    text = " ".join([f"Start with {failing.layer.name}.", *record.finding.evidence[:1]])
    return Advice(text, wording.reproductions(record))


def _covered(summary: Summary) -> str:
    covered = summary.coverage
    phases = ", ".join(sorted(covered.phases, reverse=True)) or "no phase"
    inner_ops = [f"with {op.label}" for op in OPS.values() if op.name in covered.inner_ops]
    if "rope" not in covered.inner_ops:
        inner_ops.insert(0, "without RoPE")
    return (
        f"Checked: {covered.layers_checked} of {covered.layers} layers "
        f"and {covered.heads_checked:,} of {covered.heads:,} heads, "
        f"in {wording.counted(summary.checks, 'check')} ({phases}; {', '.join(inner_ops)})."
    )


def health(layer: LayerSummary) -> list[str]:
    return [f"{flag}: {HEALTH[flag]}" for flag in layer.health]


def why_unchecked(layer: LayerSummary) -> str:
    if not layer.has_run:
        return "the trace has no sign that an image reached the tower"
    return layer.layer.unchecked or "no row has been checked yet"


def _left_out(summary: Summary) -> list[str]:
    """What was not checked, or not fully, and what is amiss besides the verdict."""
    ran = {op for layer in summary.layers for op in layer.checks_by_op}
    ops = [op.label for op in OPS.values() if op.name in ran or op.is_layer_output]
    out_of_scope = [_OUT_OF_SCOPE.format(ops=" and ".join(ops))]
    return [
        *(out_of_scope if summary.whole_model.unchecked else []),
        *(_request_caveats(summary.request) if summary.request else []),
        *_layer_caveats(summary),
        *_check_caveats(summary),
        *part_wording.caveats(summary.whole_model, summary.status),
        *reach_wording.caveats(summary.current),
        *status_caveats(summary.status),
        *wording.unknown_op_caveats(summary.unknown_ops),
        *wording.missing(summary.gaps),
        *summary.copies,
    ]


def _request_caveats(request: OneRequest) -> list[str]:
    ids = request.ids
    if ids.found:
        lines = [
            f"In the engine, that id stands for: {wording.listed(sorted(ids.found))}. "
            "Only what was sampled from these counts here."
        ]
    else:
        lines = [f"The request was not sampled, or its checks are still queued. {_HOW_TO_ASK}"]
        if ids.similar:
            lines.append(f"Similar ids of other requests: {wording.listed(sorted(ids.similar))}.")
    if request.server.failures:
        lines.append("The trace as a whole has failures; leave out --request to see them all.")
    server = request.server
    others = [*part_wording.skipped_tokens(server.part_skipped), *status_caveats(server)]
    return lines + [f"Over all requests: {line}" for line in others]


def notes(layer: LayerSummary) -> list[str]:
    """What a layer's checks leave out, and its health."""
    unexercised = [
        f"{feature} not exercised; a kernel that ignored it would pass on these inputs too"
        for feature in layer.not_exercised
    ]
    return [*layer.layer.notes, *unexercised, *health(layer)]


def _layer_caveats(summary: Summary) -> list[str]:
    unchecked: dict[str, list[str]] = defaultdict(list)
    layers: Counter[str] = Counter()
    for each in summary.layers:
        if not each.checks:
            unchecked[why_unchecked(each)].append(each.layer.name)
        if not each.layer.unchecked:
            layers.update(notes(each))
    for design, count in summary.designs.items():
        layers[f"by design, {design}; the checks allow for it"] = count
    lines = []
    for reason, names in unchecked.items():
        count_in_words = wording.counted(len(names), "layer")
        lines.append(f"{count_in_words}: unchecked, because {reason} ({wording.listed(names)})")
    return lines + [f"{wording.counted(count, 'layer')}: {text}" for text, count in layers.items()]


def _check_caveats(summary: Summary) -> list[str]:
    totals = {
        "Checks that took earlier keys from the cache, and so trust it": summary.checks_from_cache,
        "Checks in which no row could be judged": summary.checks_without_rows,
    }
    return [f"{text}: {count:,}" for text, count in totals.items() if count]


def status_caveats(status: Status) -> list[str]:
    skipped = {
        f"Checks not made, because {SKIP_REASONS.get(reason, reason)}": count
        for reason, count in status.skipped.items()
    }
    refused = {
        f"Requests that asked for a full check and were refused, because "
        f"{REFUSALS.get(reason, reason)}": count
        for reason, count in status.asked.items()
        if reason != Ask.ACCEPTED
    }
    totals = {
        "Workers that are paused, and check nothing until vllm-toy control --resume": status.paused,
        "Steps that workers served unchecked while paused": status.paused_steps,
        **refused,
        **skipped,
        "Checks dropped because the queue was full or the engine stopped": status.dropped,
        "Checks that are still waiting, or were when their worker was killed": status.pending,
        "Tokens that wait for the whole model's reference, or did then": status.part_pending,
        "Findings lost to the size cap or a disk error": status.unrecorded,
        "Errors in shadow mode itself, which the server's log describes": status.errors,
    }
    return [f"{text}: {count:,}" for text, count in totals.items() if count]
