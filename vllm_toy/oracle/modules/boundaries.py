"""Tells a fault from an engine that merely draws the lines between its modules elsewhere.

A faulty part's output is used as it is, so the glue after it is right. Where the two sides only
split a layer differently, both are off, and the two together are not. The same goes for a part
outside the layers, such as the last norm, and what follows it.
"""

from collections.abc import Collection

from vllm_toy.oracle.modules.live.history import STILL_OFF, Weighed
from vllm_toy.oracle.modules.live.measuring import Measured
from vllm_toy.reference.layout import PartKind, Point, parent_of

_FAR_OFF = 0.1


def doubtful(measured: Measured, weighed: Weighed) -> list[frozenset[Point]]:
    """Points to try without: the outputs of such parts, all of their layers, or outer parts."""
    errors = measured.error.nanmedian(dim=0).values.tolist()
    is_wrong = weighed.wrong.any(dim=0).tolist()
    in_layers = []
    outer = []
    with_wrong_glue = set()
    for place, station in enumerate(measured.stations):
        part = station.parts[-1]
        is_off = station.is_followed and (is_wrong[place] or errors[place] > _FAR_OFF)
        if part.kind == PartKind.GLUE and is_wrong[place]:
            with_wrong_glue.add(part.name)
        elif is_off and part.layer is not None:
            in_layers.append(station.point)
        elif is_off and station.point.is_output and any(is_wrong[place + 1 : place + 2]):
            outer.append(station.point)
    outputs = frozenset(x for x in in_layers if parent_of(x.module) in with_wrong_glue)
    layers = {parent_of(point.module) for point in outputs}
    followed = [station.point for station in measured.stations if station.is_followed]
    whole = frozenset(point for point in followed if parent_of(point.module) in layers)
    return [points for points in (outputs, whole, frozenset(outer)) if points]


def are_right_together(measured: Measured, weighed: Weighed, points: Collection[Point]) -> bool:
    """`measured` comes from a pass without these points. One real fault does not outvote it."""
    modules = {point.module for point in points}
    places = [
        place
        for place, station in enumerate(measured.stations)
        if any(part.name in modules for part in station.parts)
    ]
    ratios = weighed.ratio[:, places].nanmedian(dim=0).values
    return bool(places) and bool(2 * (ratios < STILL_OFF).sum() >= len(places))
