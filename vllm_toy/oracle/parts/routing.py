"""Finds the rows in which rounding may make a router choose another expert."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_toy.oracle.parts.layout import Point
from vllm_toy.oracle.parts.noise import Choice

_TIE = 5.0  # The margin, in deviations of its noise, below which either side may win.


@dataclass
class _Contest:
    """The winners of one `topk`, and the runner-up."""

    scores: Tensor  # [rows, ..., k + 1], descending
    candidates: Tensor
    squared_noise: list[Tensor] = field(default_factory=list)

    def is_close(self) -> Tensor:
        """`[rows]`"""
        margin = self.scores[..., -2] - self.scores[..., -1]
        deviation = torch.stack(self.squared_noise).mean(dim=0).sqrt()
        is_close = margin <= _TIE * math.sqrt(2) * deviation
        return is_close.reshape(len(is_close), -1).any(dim=1)


def _by_row(scores: Tensor) -> Tensor:
    has_batch_axis = scores.ndim > 2 and len(scores) == 1
    return scores[0] if has_batch_axis else scores


class Ties:
    """Over the routers that ran between two points of comparison."""

    def __init__(self) -> None:
        self._open: dict[Point, list[_Contest | None]] = {}
        self._tied: list[Tensor] = []

    def awaits(self, point: Point) -> bool:
        return point in self._open

    def note_exact(self, point: Point, choices: Sequence[Choice]) -> None:
        if choices:
            self._open[point] = [_contest(choice) for choice in choices]

    def note_noisy(self, point: Point, choices: Sequence[Choice], is_last: bool) -> None:
        for contest, choice in zip(self._open[point], choices, strict=True):
            if contest is not None:
                moved = _by_row(choice.scores).gather(-1, contest.candidates) - contest.scores
                contest.squared_noise.append(moved.nan_to_num(0.0).square().mean(dim=-1))
        if is_last:
            self._tied += [x.is_close() for x in self._open.pop(point) if x is not None]

    def of_rows(self, rows: Tensor) -> Tensor:
        is_tied = torch.zeros(len(rows), dtype=torch.bool)
        for tied in self._tied:
            if len(tied) > rows.max():
                is_tied |= tied[rows]
        return is_tied


def _contest(choice: Choice) -> _Contest | None:
    scores = _by_row(choice.scores)
    if choice.k >= scores.shape[-1]:
        return None
    top = scores.topk(choice.k + 1, dim=-1)
    return _Contest(top.values, top.indices)
