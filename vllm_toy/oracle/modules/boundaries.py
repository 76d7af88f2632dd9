"""Tells a fault from an engine that merely draws the lines between its modules elsewhere.

A faulty part's output is used as it is, so the glue after it is right. Where the two sides only
split a layer differently, a part and the glue are both off, and the two together are not. The
same goes for a part outside the layers, such as the final norm, and what follows it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from vllm_toy.oracle.modules.judge import STILL_OFF
from vllm_toy.reference.layout import PartId, PartKind, Point, parent_of

_FAR_OFF = 0.1  # Of a row's size.


class PointSummary(NamedTuple):
    """How the rows at one point fared."""

    point: Point
    parts: tuple[PartId, ...]  # Those that the comparison covers.
    is_forced: bool
    is_wrong: bool
    relative_error: float  # These two are the median row's.
    ratio: float

    @property
    def is_far_off(self) -> bool:
        return self.relative_error > _FAR_OFF


class Doubts(NamedTuple):
    """Points at which the engine may hold another tensor than transformers does."""

    outputs: frozenset[Point]  # Of wrong parts in layers whose glue is wrong too.
    insides: frozenset[Point]  # All the points inside those layers.
    outer: frozenset[Point]  # The outputs of wrong parts outside the layers, if the next is wrong.


def find_doubts(summaries: Sequence[PointSummary]) -> Doubts:
    """Find the doubtful points among `summaries`, which are in the order of the forward pass."""
    in_layers = []
    outer = []
    with_wrong_glue = set()
    for place, summary in enumerate(summaries):
        part = summary.parts[-1]
        point = summary.point
        is_off = summary.is_forced and (summary.is_wrong or summary.is_far_off)
        if point.module == part.layer or (summary.is_forced and not point.is_output):
            glue = [x for x in summary.parts if x.kind == PartKind.GLUE] or [part]
            with_wrong_glue |= {x.layer for x in glue if summary.is_wrong}
        elif is_off and part.layer is not None:
            in_layers.append(point)
        elif is_off and any(x.is_wrong for x in summaries[place + 1 : place + 2]):
            outer.append(point)
    outputs = frozenset(x for x in in_layers if parent_of(x.module) in with_wrong_glue)
    layers = {parent_of(point.module) for point in outputs}
    forced = (summary.point for summary in summaries if summary.is_forced)
    insides = frozenset(point for point in forced if parent_of(point.module) in layers)
    return Doubts(outputs, insides, frozenset(outer))


def are_right_together(summaries: Sequence[PointSummary], points: Collection[Point]) -> bool:
    """Whether a pass without these points finds their parts right. One fault does not veto it."""
    modules = {point.module for point in points}
    covering = [x for x in summaries if any(part.name in modules for part in x.parts)]
    return bool(covering) and 2 * sum(x.ratio < STILL_OFF for x in covering) >= len(covering)


def are_mostly_far_off(summaries: Sequence[PointSummary]) -> bool:
    """Whether most layers hold quite other values than transformers'."""
    layers = {summary.parts[-1].layer for summary in summaries} - {None}
    far_off = {summary.parts[-1].layer for summary in summaries if summary.is_far_off} - {None}
    return 2 * len(far_off) > len(layers)
