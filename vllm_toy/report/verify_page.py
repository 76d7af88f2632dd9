"""The page of a `Report`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import verify_wording as words
from vllm_toy.report.model_picture import ModelPicture, Tile
from vllm_toy.report.view import Statement
from vllm_toy.report.templates import Meter, Page, render
from vllm_toy.report.wording import Command, counted, replay
from vllm_toy.results.report import PartResult, Report, RequestResult
from vllm_toy.verification.restarts import Narrowed

# The ends of the logarithmic scale of error over noise.
_FLOOR = 0.25
_CEILING = 256.0
_MIN_HEIGHT = 3.0
_OPEN_STRIPS = 3
_REPLAY = "Replay it with the checkpoint, and without an engine:"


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


def _height(ratio: float) -> float:
    """NaN is as bad as it gets."""
    bounded = max(ratio, _FLOOR) if ratio < _CEILING else _CEILING
    return max(100 * math.log(bounded / _FLOOR) / math.log(_CEILING / _FLOOR), _MIN_HEIGHT)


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


def _without(lines: Sequence[str], commands: Sequence[Command]) -> list[str]:
    """The terminal has commands at the ends of lines. The page gives each a block."""
    return [line for line in lines if not line.endswith(tuple(each.line for each in commands))]


def _tile(part: PartResult, reasons: dict[str, str]) -> Tile:
    finding = part.finding
    commands = [Command(_REPLAY, replay(part.case))] if part.case else []
    lines = _without(words.part_lines(part), commands)
    reason = reasons.get(part.name)
    if finding.verdict == Verdict.UNCHECKED and reason:
        lines.append(f"Not checked: {reason}")
    elif finding.causes:
        heading = words.part_heading(part).removeprefix(f"{part.name} [{part.kind}]: ")
        lines.append(f"Found as {heading}.")
        lines.sort(key=lambda line: line not in finding.evidence)
    return Tile(part.name, part.kind, part.layer, finding.verdict, lines, commands)


def verification_page(
    found: Report, statement: Statement, narrowed: Narrowed | None = None
) -> Page:
    reasons = {gap.what: gap.why for gap in found.unchecked}
    picture = ModelPicture([_tile(part, reasons) for part in found.parts])
    strips = [_strip(request) for request in found.requests if request.positions]
    strips.sort(key=lambda strip: (strip.request.verdict.severity, strip.worst), reverse=True)
    num_judged = sum(request.verdict != Verdict.UNCHECKED for request in found.requests)
    commands = []
    restarts = []
    if narrowed is not None:
        commands = [Command("The smallest command that still fails:", narrowed.command)]
        restarts = _without(words.narrowing_lines(narrowed), commands)
    return render(
        "verify.html",
        statement=statement,
        runs=[words.title(found)],
        meters=[
            Meter("The model", picture.num_checked, len(found.parts), "parts"),
            Meter("Its logprobs", num_judged, len(found.requests), "requests"),
        ],
        found=found,
        picture=picture,
        outputs_lines=words.outputs_lines(found),
        strips=strips,
        num_open=_OPEN_STRIPS,
        noise_line=round(100 - _height(1.0), 1),
        scale=(_FLOOR, _CEILING),
        advice=words.advice(found, statement.outcome, narrowed),
        restarts=restarts,
        commands=commands,
    )
