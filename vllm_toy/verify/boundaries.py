"""Tells a fault from an engine that merely draws the lines between its modules elsewhere.

A faulty part's output is used as it is, so the glue after it is right. Where the two sides split
a layer differently, a part and the glue beside it are both far off, and the whole layer is not.
"""

from collections.abc import Sequence

from vllm_toy.oracle.parts.layout import Kind
from vllm_toy.oracle.parts.rows import find_suspects
from vllm_toy.verify.ledger import Entry

_FAR_OFF = 0.1


def _is_far_off(entry: Entry) -> bool:
    return any((x.error / x.size).median() > _FAR_OFF for x in entry.by_point().values())


def _is_off(entry: Entry, rounding: float) -> bool:
    return any(find_suspects(x, rounding).together.any() for x in entry.by_point().values())


def _is_glue(entry: Entry) -> bool:
    return entry.part.kind in (Kind.GLUE, Kind.LAYER) and entry.part.layer is not None


def doubtful_layers(entries: Sequence[Entry], rounding: float) -> set[str]:
    with_wrong_part = {x.part.layer for x in entries if not _is_glue(x) and _is_far_off(x)}
    glue = [x for x in entries if _is_glue(x) and x.part.layer in with_wrong_part]
    return {entry.part.name for entry in glue if _is_off(entry, rounding)}


def any_is_right(entries: Sequence[Entry], layers: set[str], rounding: float) -> bool:
    """`entries` come from a pass that took these layers whole."""
    return any(x.part.name in layers and not _is_off(x, rounding) for x in entries)


def are_mostly_far_off(entries: Sequence[Entry]) -> bool:
    layers = {entry.part.layer for entry in entries} - {None}
    far_off = {entry.part.layer for entry in entries if _is_far_off(entry)} - {None}
    return 2 * len(far_off) > len(layers)
