"""What `vllm-toy report` and `inspect` say of a trace: its attention layers and its parts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_toy.oracle.finding import HEALTH, Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.report import wording
from vllm_toy.report.heatmap import heatmap
from vllm_toy.report.page import ModelPicture, Page, render
from vllm_toy.report.trace_fields import summary_fields
from vllm_toy.report.view import (
    Command,
    JsonObject,
    Lines,
    Meter,
    PageContent,
    ResultView,
    Table,
    TerminalBlock,
    View,
)
from vllm_toy.results.report import SAMPLER, ExitCode, Outcome, conclude
from vllm_toy.results.summary import Summary, summarise
from vllm_toy.results.totals import FailureGroup, LayerSummary, PartSummary
from vllm_toy.results.trace_report import HOW_TO_ASK
from vllm_toy.results.whole_model import WholeModel
from vllm_toy.text import counted, listed
from vllm_toy.trace.parts import Method, PartFailure
from vllm_toy.trace.reader import Trace, load_trace
from vllm_toy.trace.schema import Record

_COLUMNS = ("layer", ">checks", ">heads", "covered", ">error/budget", "verdict", "causes, health")
_PART_COLUMNS = ("parts", ">checked", ">checks", ">rows", ">error/limit", "verdict", "causes")
_EXAMPLES = 5
_METHODS: dict[str, str] = {Method.BY_PART: "part by part", Method.BY_PATH: "by a token's path"}


def html_report(trace: Trace | str | os.PathLike[str]) -> Page:
    """The page of `vllm-toy report --html`. It displays in a notebook, and has `save(path)`."""
    if not isinstance(trace, Trace):
        trace = load_trace(trace)
    summary = summarise(trace, by_head=True)
    return render(TraceView(summary, conclude(summary.report)))


class TraceView(View):
    def __init__(self, summary: Summary, outcome: Outcome, tokens: Sequence[str] = ()) -> None:
        """The page needs a summary by head, and labels the keys of decoder layers with `tokens`."""
        super().__init__(summary.report, outcome)
        self._summary = summary
        self._tokens = tokens
        self._models = list(dict.fromkeys(manifest.model for manifest in summary.manifests))

    @property
    def finding(self) -> str:
        summary = self._summary
        text = _finding(summary, self.outcome.verdict)
        if summary.newest is not None:
            text += _in_which_start(summary, self.outcome.verdict)
        if summary.request is None:
            return text
        ids = summary.request.ids
        opening = f"Request {ids.wanted}." if ids.found else f"No check of request {ids.wanted}."
        return f"{opening} {text}".strip()

    @property
    def covered(self) -> str:
        text = _covered(self._summary)
        newest = self._summary.newest
        if newest is not None:
            text = f"Over all starts. {text} The newest start alone. {_covered(newest)}"
        return f"{text} {self.report.reach}".rstrip()

    @property
    def _shown_parts(self) -> list[PartSummary]:
        """The parts of the table and the picture. A model without any check is left out."""
        summary = self._summary
        return summary.sampler.parts if summary.whole_model.unchecked else summary.parts

    def blocks(self) -> Iterator[TerminalBlock]:
        summary = self._summary
        for model in self._models:
            yield Lines(*wording.titles(x for x in summary.manifests if x.model == model), "")
            yield Table(_COLUMNS, [_layer_row(x) for x in summary.layers if x.model == model])
            parts = [part for part in self._shown_parts if part.model == model]
            if any(part.checks for part in parts):
                yield Lines("")
                yield Table(_PART_COLUMNS, _part_rows(parts))
        in_layers = [self._layer_failure(x, group) for x in summary.layers for group in x.failures]
        yield from _examples(in_layers, len(in_layers), "failures")
        in_parts = [self._part_failure(x, x.failures[0]) for x in summary.parts if x.failures]
        num_in_parts = sum(len(part.failures) for part in summary.parts)
        yield from _examples(in_parts, num_in_parts, "failures of parts")
        yield from self.ending()

    def fields(self) -> JsonObject:
        return summary_fields(self._summary)

    def results(self) -> Iterator[ResultView]:
        def named(model: str, name: str) -> str:
            return name if len(self._models) == 1 else f"{model}: {name}"

        for layer in self._summary.layers:
            yield replace(self._layer_view(layer), name=named(layer.model, layer.name))
        for part in self._summary.parts:  # It may have the name of the attention layer in it.
            yield replace(self._part_view(part), name=named(part.model, f"part {part.name}"))

    def page(self) -> PageContent:
        summary = self._summary
        advice, commands = self._advice()
        whole = summary.whole_model
        title = f"The whole {whole.subject}, {_methods(whole)}"
        values = {
            "advice": advice,
            "commands": commands,
            "picture": ModelPicture([self._part_view(part) for part in self._shown_parts]),
            "picture_title": "The sampler" if whole.unchecked else title,
            "has_model": not whole.unchecked,
            "data": heatmap(summary, self._tokens),
        }
        titles = wording.titles(summary.manifests)
        return PageContent("report.html", titles, _meters(summary.current), values)

    def _layer_failure(self, layer: LayerSummary, group: FailureGroup[Record]) -> ResultView:
        record = group.example
        return ResultView(
            name=f"{record.place} ({group.count:,} of {layer.checks:,} checks)",
            verdict=group.verdict,
            lines=self._failure_lines(layer, group),
            commands=wording.reproductions(record),
        )

    def _part_failure(self, part: PartSummary, group: FailureGroup[PartFailure]) -> ResultView:
        example = group.example
        words = [part.name, " ".join([" and ".join(example.phases), part.kind]).strip()]
        words = list(dict.fromkeys(words))  # The sampler's name is also its kind.
        if example.requests:
            noun = "request" if len(example.requests) == 1 else "requests"
            words.append(f"{noun} {listed(example.requests)}")
        place = f"{', '.join(words)} ({group.count:,} of {counted(part.checks, 'check')})"
        return ResultView(place, group.verdict, lines=self._failure_lines(part, group))

    def _failure_lines(
        self,
        owner: LayerSummary | PartSummary,
        group: FailureGroup[Record] | FailureGroup[PartFailure],
    ) -> list[str]:
        lines = wording.finding_lines(group.example.finding)
        if self._summary.is_from_an_earlier_start(owner, group):
            return ["Found by an earlier start, and not by the newest.", *lines]
        return lines

    def _layer_view(self, layer: LayerSummary) -> ResultView:
        if layer.unchecked:
            return ResultView(layer.name, layer.verdict, layer.unchecked)
        failures = [self._layer_failure(layer, group) for group in layer.failures]
        lines = [str(line) for x in failures for line in (x.name, *x.lines, *x.commands)]
        message = ", ".join(layer.causes) or counted(layer.checks, "check")
        return ResultView(layer.name, layer.verdict, message, lines + layer.notes)

    def _part_view(self, part: PartSummary) -> ResultView:
        failures = [self._part_failure(part, group) for group in part.failures]
        lines = [line for each in failures for line in (each.name, *each.lines)]
        checks = counted(part.checks, "check")
        if part.unchecked:
            lines.append(f"Not checked, because {part.unchecked}.")
        elif part.kind == SAMPLER:
            lines.append(f"Judged {counted(part.rows, 'token')} by the device's own logits.")
        else:
            rows = counted(part.rows, "row")
            lines.append(f"Worst of {rows} in {checks}: {part.budget_ratio:.3g} times its budget.")
        if failures and part.budget_ratio <= 1:
            lines.append("No row is wrong by itself; the evidence adds up over rows.")
        message = part.unchecked or ", ".join(part.causes) or checks
        return ResultView(part.name, part.verdict, message, lines, part.kind, part.layer)

    def _advice(self) -> tuple[str, Sequence[Command]]:
        summary = self._summary
        verdict = self.outcome.verdict
        if verdict == Verdict.ROUNDING:
            return _passing_advice(summary), ()
        for layer in summary.layers_with(verdict):
            if layer.failures:
                record = layer.failures[0].example
                text = " ".join([f"Start with {layer.name}.", *record.finding.evidence[:1]])
                return text, wording.reproductions(record)
        for part in summary.parts_with(verdict):
            if part.failures:
                evidence = part.failures[0].example.finding.evidence[:1]
                verify = "vllm-toy verify, with the server's flags, examines it and saves a case."
                if part.kind == SAMPLER:
                    verify = "vllm-toy verify, with the server's flags, tries each of its settings."
                return " ".join([f"Start with {part.name}.", *evidence, verify]), ()
        if wording.unknown_op_headline(summary.unknown_ops, verdict):
            return wording.UNKNOWN_OP_ADVICE, ()
        if self.outcome.exit_code == ExitCode.UNCHECKED:
            return _unchecked_advice(summary), ()
        return "Read the server's log.", ()


def _finding(summary: Summary, verdict: Verdict) -> str:
    if verdict == Verdict.ROUNDING:
        return _passing_headline(summary.current, bool(summary.gaps))
    unknown = wording.unknown_op_headline(summary.unknown_ops, verdict)
    if verdict == Verdict.UNCHECKED:
        return unknown or ""
    what = wording.failure_in_words(verdict)
    failing = summary.layers_with(verdict)
    parts = _first_wrong_part(summary, verdict)
    first_part = f" The first wrong part is {parts}." if parts else ""
    if not failing:
        if parts:
            place = "the whole model" if summary.whole_model.parts_with(verdict) else "the sampler"
            return f"{what} in {place}.{first_part}"
        lost = f"{what}: counted, but its record did not reach the disk. See the server's log."
        return unknown or lost
    first, *others = failing
    text = f"{what} in {first.name} ({first.causes[0]})"
    if others:
        text += f", and in {len(others)} more of {len(summary.layers)} layers"
    return f"{text}.{first_part}"


def _first_wrong_part(summary: Summary, verdict: Verdict) -> str | None:
    failing = summary.parts_with(verdict)
    if not failing:
        return None
    first = failing[0]
    text = f"{first.name} ({first.causes[0]})"
    if len(failing) > 1:
        text += f"; in all, {len(failing):,} of {len(summary.parts):,} parts are wrong"
    return text


def _passing_headline(summary: Summary, has_gaps: bool) -> str:
    whole = summary.whole_model
    checks = "The one check is" if summary.checks == 1 else f"All {summary.checks:,} checks are"
    text = f"{checks} within what rounding explains"
    covered = summary.coverage
    if covered.layers_checked < covered.layers:
        text += f", in {covered.layers_checked} of {covered.layers} layers"
    unhealthy = summary.first_unhealthy
    if unhealthy is not None:
        text += f", but the model looks unhealthy from {unhealthy.name} on"
    if whole.unchecked:
        sampler = " and the sampler were" if summary.sampler.tokens else " was"
        text += f". Only attention{sampler} checked"
    else:
        subject = whole.subject
        parts = f"{whole.parts_checked:,} of the {subject}'s {len(whole.parts):,} parts"
        tokens = counted(whole.tokens, "token")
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


def _in_which_start(summary: Summary, verdict: Verdict) -> str:
    newest = summary.current
    if verdict in (Verdict.ROUNDING, Verdict.UNCHECKED) or newest.verdict == verdict:
        return ""
    return f" That is from an earlier start; the newest start's own verdict is {newest.verdict}."


def _covered(summary: Summary) -> str:
    covered = summary.coverage
    phases = ", ".join(sorted(covered.phases, reverse=True)) or "no phase"
    inner_ops = [f"with {op.label}" for op in OPS.values() if op.name in covered.inner_ops]
    if "rope" not in covered.inner_ops:
        inner_ops.insert(0, "without RoPE")
    tokens = summary.sampler.tokens
    sampler = f" The sampler, on {counted(tokens, 'token')}." if tokens else ""
    return (
        f"Checked: {covered.layers_checked} of {covered.layers} layers "
        f"and {covered.heads_checked:,} of {covered.heads:,} heads, "
        f"in {counted(summary.checks, 'check')} ({phases}; {', '.join(inner_ops)}). "
        f"{_parts_covered(summary.whole_model)}{sampler}"
    )


def _parts_covered(whole: WholeModel) -> str:
    if whole.unchecked:
        return f"Attention only: the whole model was not checked, because {whole.unchecked}."
    phases = ", ".join(sorted(whole.phases, reverse=True)) or "no phase"
    return (
        f"The whole {whole.subject}, {_methods(whole)}: "
        f"{whole.parts_checked:,} of {len(whole.parts):,} parts, "
        f"on {counted(whole.tokens, 'token')} ({phases})."
    )


def _methods(whole: WholeModel) -> str:
    """Word how the parts were judged, such as "part by part"."""
    methods = [_METHODS.get(method, f"by the method {method!r}") for method in whole.methods]
    return " and ".join(methods) or "by an unknown method"


def _passing_advice(summary: Summary) -> str:
    unhealthy = summary.first_unhealthy
    if unhealthy is None:
        return wording.NOTHING_TO_FIX
    symptom = HEALTH[unhealthy.health[0]]
    return f"The kernels are right. Look at what feeds {unhealthy.name}: {symptom}"


def _unchecked_advice(summary: Summary) -> str:
    if summary.losses or summary.current.losses:
        return "Something that was to be checked is missing. The verdict says what, and why."
    if summary.request is not None:
        return HOW_TO_ASK
    if any(each.layer.unchecked for each in summary.layers):
        return "See why layers cannot be checked. --min-coverage sets how many have to be."
    return "Send more requests, or raise --toy-shadow-budget. The list says what was left out."


def _meters(summary: Summary) -> list[Meter]:
    covered = summary.coverage
    with_rope = sum(layer.checks_by_op["rope"] > 0 for layer in summary.layers)
    whole = summary.whole_model
    return [
        Meter("Attention", covered.layers_checked, covered.layers, "layers"),
        Meter("Its heads", covered.heads_checked, covered.heads, "heads"),
        Meter("RoPE" if with_rope else "RoPE, if any", with_rope, covered.layers, "layers"),
        Meter(
            f"The whole {whole.subject}",
            whole.parts_checked,
            len(whole.parts),
            "parts",
        ),
    ]


def _layer_row(summary: LayerSummary) -> list[object]:
    covered = sorted(summary.phases, reverse=True) + summary.inner_ops
    return [
        summary.name,
        f"{summary.checks:,}",
        f"{len(summary.head_ratios)}/{summary.num_heads}" if summary.num_heads else "",
        " ".join(covered),
        f"{summary.budget_ratio:.3g}" if summary.checks else "",
        summary.verdict,
        ", ".join(summary.causes + summary.health),
    ]


def _part_rows(parts: Sequence[PartSummary]) -> list[list[object]]:
    """A row for the sound parts of each kind, and then one for each failing part."""
    rows = []
    for kind in dict.fromkeys(part.kind for part in parts):
        if sound := [part for part in parts if part.kind == kind and not part.failures]:
            rows.append(_parts_row(kind, sound))
    return rows + [_parts_row(part.name, [part]) for part in parts if part.failures]


def _parts_row(name: str, parts: Sequence[PartSummary]) -> list[object]:
    """One row for several parts. Those that have a check share their verdict."""
    checked = [part for part in parts if part.checks]
    return [
        name,
        f"{len(checked)}/{len(parts)}",
        f"{sum(part.checks for part in parts):,}",
        f"{sum(part.rows for part in parts):,}",
        f"{max(part.budget_ratio for part in checked):.3g}" if checked else "",
        (checked or parts)[0].verdict,
        ", ".join(cause for part in parts for cause in part.causes),
    ]


def _examples(failures: Sequence[ResultView], total: int, noun: str) -> Iterator[Lines]:
    """Show the worst few of `total` failures in full."""
    shown = sorted(failures, key=lambda failure: -failure.verdict.severity)[:_EXAMPLES]
    for failure in shown:
        yield Lines("", failure.name, verdict=failure.verdict)
        yield Lines.indented([*failure.lines, *failure.commands])
    if total > len(shown):
        yield Lines("", f"--json lists the other {total - len(shown):,} {noun}.")
