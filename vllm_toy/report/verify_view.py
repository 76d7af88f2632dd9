"""What `vllm-toy verify` says of its report: the outputs, the parts, and any restarts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.json_output import finding_fields
from vllm_toy.report.page import ModelPicture
from vllm_toy.report.view import (
    Command,
    JsonObject,
    Lines,
    Meter,
    PageContent,
    PartGrid,
    ResultView,
    TerminalBlock,
    View,
)
from vllm_toy.report.wording import NOTHING_TO_FIX, replay, with_causes
from vllm_toy.results.report import (
    CONFIGURED,
    EAGER,
    ExitCode,
    Outcome,
    PartResult,
    Report,
    RequestResult,
)
from vllm_toy.results.skipped import Reason
from vllm_toy.text import counted, listed
from vllm_toy.trace.schema import FAILURES
from vllm_toy.verification.engines import Narrowed, Restart

_MAX_DETAILED = 3
_REPLAY = "Replay it with the checkpoint, and without an engine:"
_SERVED = (
    "That has no part in the verdict: sampling, another prompt or another model also give "
    "unlikely tokens."
)
_ENGINES: dict[tuple[str, ...], str] = {
    (CONFIGURED,): "the engine as configured",
    (EAGER,): "the second engine",
}
_OPEN_STRIPS = 3
# The ends of the logarithmic scale of error over noise.
_FLOOR = 0.25
_CEILING = 256.0
_MIN_HEIGHT = 3.0


class VerifyView(View):
    def __init__(self, report: Report, outcome: Outcome, narrowed: Narrowed | None = None) -> None:
        super().__init__(report, outcome)
        self._narrowed = narrowed
        self._title = f"{report.model} on {report.device}, in {report.dtype}"
        self._judged = [each for each in report.requests if each.verdict != Verdict.UNCHECKED]
        # Bugs first, each verdict in the order of the forward pass.
        self._failing = [part for part in report.parts if part.verdict in FAILURES]
        self._failing.sort(key=lambda part: -part.verdict.severity)

    @property
    def finding(self) -> str:
        report = self.report
        outputs = report.outputs
        num_checked = report.parts_checked
        if report.first is not None:
            first = with_causes(report.first.name, report.first.finding.causes)
            return f"The first wrong part is {first}."
        if outputs.verdict == Verdict.BUG:
            though = ", though no part that was checked is" if num_checked else ""
            return f"{with_causes('The outputs are wrong', outputs.causes)}{though}."
        if self._failing:
            return f"No bug, but precision is lost, first in {self._failing[0].name}."
        if outputs.verdict == Verdict.PRECISION_LOSS:
            return "No bug, but the outputs have lost precision."
        if self.outcome.exit_code == ExitCode.UNCHECKED:
            return ""
        subjects = ["the outputs"] if outputs.verdict == Verdict.ROUNDING else []
        if num_checked:
            share = "all" if num_checked == len(report.parts) else f"{num_checked:,} of"
            subjects.append(f"{share} {len(report.parts):,} parts")
        subject = " and ".join(subjects).capitalize()
        noise = report.dtype if report.reach is None else report.reach.noise
        return f"{subject} match transformers, within the noise of {noise}."

    @property
    def covered(self) -> str:
        report = self.report
        outputs = "no outputs"
        if self._judged:
            positions = counted(sum(len(each.positions) for each in self._judged), "position")
            requests = counted(len(self._judged), "request")
            outputs = f"{report.output_kind} at {positions} of {requests}"
        num_checked = report.parts_checked
        parts = f"{num_checked:,} of {len(report.parts):,} parts" if num_checked else "no parts"
        return f"Checked: {outputs}, and {parts}. {report.reach or ''}".rstrip()

    @property
    def left_out(self) -> list[str]:
        """What was skipped. The notes are about failures, and so stand beside those."""
        return self.skipped_lines()

    def blocks(self) -> Iterator[TerminalBlock]:
        report = self.report
        yield self.verdict_line()
        yield Lines(self._title, "")
        yield Lines(f"Outputs: {report.outputs.verdict}", verdict=report.outputs.verdict)
        yield Lines.indented(self._outputs_lines())
        if report.parts_checked:
            yield Lines("")
            yield PartGrid(report.parts)
        for part in self._failing[:_MAX_DETAILED]:
            yield Lines(
                "", f"{part.name} [{part.kind}]: {self._found_as(part)}", verdict=part.verdict
            )
            yield Lines.indented([*_part_lines(part), *_replay(part)])
        if others := [part.name for part in self._failing[_MAX_DETAILED:]]:
            yield Lines("", f"Also beyond rounding (--json has the details): {listed(others)}.")
        if report.notes:
            yield Lines("", *report.notes)
        if report.served:
            yield Lines("", *self._served_lines())
        if self._narrowed is not None:
            yield Lines("", "Restarts:")
            yield Lines.indented(self._restarts())
        yield Lines("", *self.scope)
        if self.outcome.verdict != Verdict.ROUNDING:
            yield Lines(self._advice())

    def fields(self) -> JsonObject:
        report = self.report
        narrowed = self._narrowed
        return {
            "model": report.model,
            "device": report.device,
            "dtype": report.dtype,
            "first": None if report.first is None else report.first.name,
            "outputs": finding_fields(report.outputs),
            "narrowed": None if narrowed is None else _narrowed_fields(narrowed),
            "parts": [_part_fields(part) for part in report.parts],
            "requests": report.requests,
            "served": report.served,
        }

    def results(self) -> Iterator[ResultView]:
        outputs = self.report.outputs
        is_checked = outputs.verdict != Verdict.UNCHECKED
        message = ", ".join(outputs.causes) if is_checked else " ".join(outputs.evidence)
        lines = [*self._outputs_lines(), *self.report.notes, *map(str, self._restarts())]
        yield ResultView("outputs", outputs.verdict, message, lines)
        yield from map(self._part_view, self.report.parts)

    def page(self) -> PageContent:
        report = self.report
        strips = [_strip(request) for request in report.requests if request.positions]
        strips.sort(key=lambda strip: (strip.request.verdict.severity, strip.worst), reverse=True)
        meters = [
            Meter("The model", report.parts_checked, len(report.parts), "parts"),
            Meter(f"Its {report.output_kind}", len(self._judged), len(report.requests), "requests"),
        ]
        restarts = self._restarts()
        values = {
            "picture": ModelPicture([self._part_view(part) for part in report.parts]),
            "outputs_lines": self._outputs_lines(),
            "strips": strips,
            "num_open": _OPEN_STRIPS,
            "noise_line": round(100 - _height(1.0), 1),
            "scale": (_FLOOR, _CEILING),
            "advice": self._advice(),
            "restarts": [line for line in restarts if isinstance(line, str)],
            "commands": [line for line in restarts if isinstance(line, Command)],
        }
        return PageContent("verify.html", [self._title], meters, values)

    def _outputs_lines(self) -> list[str]:
        outputs = self.report.outputs
        requests = self.report.requests
        lines = [*outputs.evidence, *outputs.warnings]
        wrong = [repr(request.name) for request in requests if request.verdict == Verdict.BUG]
        if 0 < len(wrong) < len(requests):
            lines.append(f"Wrong: {listed(wrong)}.")
        return lines

    def _served_lines(self) -> list[str]:
        """Describe the least likely of the served answers."""
        answers = sorted(self.report.served, key=lambda answer: answer.mean_logprob)
        lines = [line for answer in answers[:_MAX_DETAILED] for line in answer.lines()]
        if others := answers[_MAX_DETAILED:]:
            lines.append(f"--json has {counted(len(others), 'likelier answer')} too.")
        return [*lines, _SERVED]

    def _part_view(self, part: PartResult) -> ResultView:
        message = ", ".join(part.finding.causes)
        lines = _part_lines(part)
        if part.verdict == Verdict.UNCHECKED:
            # A second engine's loss is newer than what the part's own finding says.
            lost = self.report.skipped_for(Reason.PARTS_LOST)
            lines = [f"Not checked: {each.why}." for each in lost] or lines
            message = " ".join(lines)
        elif part.finding.causes:
            lines.append(f"Found as {self._found_as(part)}.")
            lines.sort(key=lambda line: line not in part.finding.evidence)
        return ResultView(
            part.name, part.verdict, message, lines, part.kind, part.layer, _replay(part)
        )

    def _found_as(self, part: PartResult) -> str:
        """Word a failure, such as "bug (gain) in decode, on rank 1, in both engines"."""
        text = with_causes(part.verdict, part.finding.causes)
        if part.phases:
            text += f" in {' and '.join(part.phases)}"
        if part.ranks:
            ranks = listed([str(rank) for rank in part.ranks])
            text += f", on {'rank' if len(part.ranks) == 1 else 'ranks'} {ranks}"
        if any(EAGER in each.engines for each in self.report.parts):
            text += f", in {_ENGINES.get(part.engines, 'both engines')}"
        return text

    def _restarts(self) -> list[str | Command]:
        narrowed = self._narrowed
        if narrowed is None:
            return []
        cure = "No setting was shown to cure it."
        for trial in narrowed.cures[:1]:
            cure = f"What cures it: turning off {trial.switch} ({trial.change})."
        smallest = Command("The smallest command that still fails:", narrowed.command)
        return [*map(_restart_line, narrowed.trials), smallest, cure]

    def _advice(self) -> str:
        report = self.report
        if report.first is not None and report.why_no_reference is not None:
            return f"Start with {report.first.name}. Without a reference, the model is not cleared."
        if report.first is not None:
            return f"Start with {report.first.name}. The parts before it are not to blame."
        if report.outputs.verdict == Verdict.BUG:
            if self._narrowed is not None:
                return "Debug with the smallest command that still fails, and put it in a report."
            if report.device.startswith("http") and report.why_no_reference is None:
                return (
                    "Run this on the server's machine with its flags and no --url, "
                    "to find the part."
                )
            return "Run the engine with --narrow, to find the setting that the fault depends on."
        if self.outcome.verdict == Verdict.PRECISION_LOSS:
            return "If you did not ask for a coarser format there, look at that kernel's dtypes."
        if self.outcome.exit_code == ExitCode.UNCHECKED:
            return "See what was not checked, and why."
        return NOTHING_TO_FIX


def _part_lines(part: PartResult) -> list[str]:
    finding = part.finding
    size = (
        f"Worst of {counted(finding.rows, 'row')}: {finding.budget_ratio:.3g} times its "
        f"budget. Relative error {finding.relative_error:.3g}, and at most "
        f"{finding.max_abs_error:.3g} in one element."
    )
    return [*([size] if finding.rows else []), *finding.evidence, *finding.warnings]


def _replay(part: PartResult) -> list[Command]:
    return [Command(_REPLAY, replay(part.case))] if part.case else []


def _restart_line(trial: Restart) -> str:
    if trial.cures:
        result = "CURED"
    else:
        result = "still fails" if trial.verdict == Verdict.BUG else "not known"
    remark = f"; {trial.remark}" if trial.remark else ""
    return f"Without {trial.switch} ({trial.change}): {result}{remark}."


def _part_fields(part: PartResult) -> JsonObject:
    finding = part.finding
    brief = {"verdict": finding.verdict, "causes": finding.causes}
    return {**vars(part), **brief, "finding": finding_fields(finding)}


def _narrowed_fields(narrowed: Narrowed) -> JsonObject:
    cures = [trial.switch for trial in narrowed.cures]
    return {"command": narrowed.command, "cures": cures, "trials": narrowed.trials}


@dataclass(frozen=True)
class Strip:
    """A request's errors, in a box with one unit of width to a position and a height of 100."""

    request: RequestResult
    width: int
    decode_start: int
    sound: str  # SVG paths.
    wrong: str
    worst: float

    @property
    def caption(self) -> str:
        size = f"at most {self.worst:.3g} times the noise"
        if not math.isfinite(self.worst):
            size = "some are not finite"
        wrong = self.request.wrong_positions
        if not wrong:
            return size
        return f"{counted(len(wrong), 'token')} off, from token {min(wrong):,}; {size}"


def _strip(request: RequestResult) -> Strip:
    start = min(request.positions)
    wrong = set(request.wrong_positions)
    bars = {
        position: f"M{position - start} 100h.85v-{_height(ratio):.0f}h-.85z"
        for position, ratio in zip(request.positions, request.ratios, strict=True)
    }
    return Strip(
        request,
        width=max(request.positions) - start + 1,
        decode_start=request.prompt_length - start,
        sound="".join(bar for position, bar in bars.items() if position not in wrong),
        wrong="".join(bar for position, bar in bars.items() if position in wrong),
        worst=max(math.inf if math.isnan(ratio) else ratio for ratio in request.ratios),
    )


def _height(ratio: float) -> float:
    """Scale an error over its noise to the height of a bar. NaN is as bad as it gets."""
    bounded = max(ratio, _FLOOR) if ratio < _CEILING else _CEILING
    return max(100 * math.log(bounded / _FLOOR) / math.log(_CEILING / _FLOOR), _MIN_HEIGHT)
