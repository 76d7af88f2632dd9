"""Tells a fault from an engine that merely draws the lines between its modules elsewhere.

A faulty part's output is used as it is, so the glue after it is right. Where the two sides split
a layer differently, a part and the glue beside it are both off, and the whole layer is not.
The same goes for a part outside the layers, such as the last norm, and the part after it.
"""

import itertools
from collections.abc import Collection, Sequence

from vllm_toy.oracle.modules.row_errors import find_suspects
from vllm_toy.reference.layout import PartKind, parent_of
from vllm_toy.verification.ledger import Entry

_FAR_OFF = 0.1


def _is_far_off(entry: Entry) -> bool:
    return any((x.error / x.size).median() > _FAR_OFF for x in entry.by_point().values())


def _is_off(entry: Entry, rounding: float) -> bool:
    return any(find_suspects(x, rounding).together.any() for x in entry.by_point().values())


def _is_glue(entry: Entry) -> bool:
    return entry.part.kind in (PartKind.GLUE, PartKind.LAYER) and entry.part.layer is not None


def doubtful(entries: Sequence[Entry], rounding: float) -> dict[str, str]:
    """Modules whose insides may not line up, each with the part that would then be right."""
    found = {}
    with_wrong_glue = {x.part.layer for x in entries if _is_glue(x) and _is_off(x, rounding)}
    for entry in entries:
        layer = entry.part.layer
        if layer and layer in with_wrong_glue and not _is_glue(entry) and _is_off(entry, rounding):
            found[layer] = layer
    for entry, following in itertools.pairwise(entries):
        is_outer = entry.part.layer is None and entry.part.kind == PartKind.NORM
        if is_outer and _is_off(entry, rounding) and _is_off(following, rounding):
            found[parent_of(entry.part.name)] = following.part.name
    return found


def any_is_right(entries: Sequence[Entry], names: Collection[str], rounding: float) -> bool:
    """`entries` come from a pass that took the doubtful modules whole."""
    return any(x.part.name in names and not _is_off(x, rounding) for x in entries)


def are_mostly_far_off(entries: Sequence[Entry]) -> bool:
    layers = {entry.part.layer for entry in entries} - {None}
    far_off = {entry.part.layer for entry in entries if _is_far_off(entry)} - {None}
    return 2 * len(far_off) > len(layers)
