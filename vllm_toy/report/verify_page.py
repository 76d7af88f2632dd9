"""The page of a `Verification`. It has no script."""

import math
from dataclasses import dataclass

from vllm_toy.report import verify_wording as words
from vllm_toy.report.page import Page, asset, template
from vllm_toy.report.statement import Statement
from vllm_toy.report.verify_grid import SYMBOLS, blocks_of
from vllm_toy.verify.restarts import Narrowed
from vllm_toy.verify.result import RequestResult, Verification

# The ends of the logarithmic scale of error over noise.
_FLOOR, _CEILING = 0.25, 256.0
_MIN_HEIGHT = 3.0


@dataclass(frozen=True)
class Strip:
    """A request's errors, in a box with one unit of width to a position and a height of 100."""

    request: RequestResult
    width: int
    decode_start: int
    sound: str  # SVG paths.
    wrong: str
    worst: float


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


def verification_page(
    found: Verification, statement: Statement, narrowed: Narrowed | None = None
) -> Page:
    strips = [_strip(request) for request in found.requests if request.positions]
    text = template("verify.html").render(
        style=asset("page.css") + asset("verify.css"),
        found=found,
        first=found.first,
        statement=statement,
        words=words,
        symbols=SYMBOLS,
        blocks=list(blocks_of(found.parts)),
        failing=words.failing_parts(found),
        strips=strips,
        widest=max((strip.width for strip in strips), default=1),
        noise_line=100 - _height(1.0),
        scale=(_FLOOR, _CEILING),
        narrowed=narrowed,
    )
    return Page(text)
