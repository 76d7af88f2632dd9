"""Finds one request's rows among those that a tower computed.

A tower's rows have no positions. One call may hold the media of several requests, a request's media
may lie in several calls, and what came from the encoder cache was computed for an earlier request.
The scheduler says which media each call held, and their sizes say about where each one starts. Rows
that are not simply all of a request's own calls count only if they are close to the reference's.
Otherwise the tower is judged as a whole, by what the decoder got.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.reference.module_map import MODALITIES_OF, Stream
from vllm_toy.trace.recording import MediaItem, Recording, RecordingIndex

_CLOSE = 0.1  # Of a row's norm.
_PROBED_ROWS = 32
_MAX_SHIFT = 3  # A sound may have an odd row that gives no token, which moves the next one's start.
_MAX_SHIFTED_EDGES = 4


class Site(NamedTuple):
    """One tensor of a tower."""

    stream: Stream
    turn: int  # The reference's earlier calls of this tower: pictures come before video.
    module: str  # The engine's path.
    slot: str


class _Edge(NamedTuple):
    """Where an item's rows start or end in a call."""

    call: int
    row: int
    is_estimate: bool


class _Piece(NamedTuple):
    call: int
    start: int
    stop: int


class _Place(NamedTuple):
    pieces: Sequence[_Piece]
    is_filled: Tensor  # [rows]: those of the reference that the engine has, without its padding.


class _Source(NamedTuple):
    """Where one of a request's media was encoded."""

    call: int
    item: MediaItem  # Its `request` is the one for which that was done.


class TowerRows:
    """One request's rows in the towers."""

    def __init__(self, index: RecordingIndex, request: str) -> None:
        self._index = index
        self._request = request
        self._sources = [(x, _source_of(x, index)) for x in index.media.get(request, ())]
        self._places: dict[tuple[object, ...], _Place] = {}

    def locate(
        self,
        recording: Recording,
        site: Site,
        expected: Tensor,
        real_rows: Sequence[Tensor],
    ) -> None:
        """Find where the rows lie for which the reference has `expected`, `[rows, width]`.

        An engine may leave out padding. `real_rows` are the masks of the rows that it then keeps.
        """
        stream, turn, module, slot = site
        sources = self._sources_for(site)
        sizes = self._sizes(recording, site, expected.shape[1])
        key = (stream, turn, len(expected), *sizes.items())
        if not sizes or key in self._places:
            return
        masks = [torch.ones(len(expected), dtype=torch.bool), *real_rows]
        places = [
            _Place(pieces, mask)
            for pieces in dict.fromkeys(self._cuts(sources, stream, sizes))
            for mask in masks
            if sum(x.stop - x.start for x in pieces) == int(mask.sum())
        ]
        if not places:
            return
        is_own = all(x.item.request == self._request for x in sources)
        others = (x for call in sizes for x in self._items_in(call, stream))
        if is_own and all(x in (source.item for source in sources) for x in others):
            self._places[key] = places[0]
            return
        calls = {call: recording.encoder_rows(module, slot, call) for call in sizes}
        distances = [_distance(place, calls, expected) for place in places]
        if min(distances) < _CLOSE:
            self._places[key] = places[distances.index(min(distances))]

    def read(
        self,
        recording: Recording,
        site: Site,
        shape: torch.Size,
    ) -> tuple[Tensor, Tensor] | None:
        """Return `[rows, width]`, and a mask of the rows that the engine has. Others are zero."""
        stream, turn, module, slot = site
        sizes = self._sizes(recording, site, shape[1])
        place = self._places.get((stream, turn, shape[0], *sizes.items()))
        if place is None:
            return None
        calls = {call: recording.encoder_rows(module, slot, call) for call in sizes}
        rows = torch.zeros(shape)
        rows[place.is_filled] = torch.cat([calls[x.call][x.start : x.stop] for x in place.pieces])
        return rows, place.is_filled

    def _sources_for(self, site: Site) -> list[_Source]:
        """The media that the reference gives this tower in this turn, if all have rows."""
        present = {item.modality for item, _ in self._sources}
        modalities = [x for x in MODALITIES_OF.get(site.stream, sorted(present)) if x in present]
        wanted = modalities[site.turn : site.turn + 1]
        found = [x for item, x in self._sources if item.modality in wanted]
        return [] if None in found else [x for x in found if x is not None]

    def _sizes(self, recording: Recording, site: Site, width: int) -> dict[int, int]:
        """How many rows each call with the request's media has there. Empty if one has none."""
        calls = [source.call for source in self._sources_for(site)]
        by_call = {call: recording.encoder_pieces(site.module, site.slot, call) for call in calls}
        if not all(x and {piece.width for piece in x} == {width} for x in by_call.values()):
            return {}
        return {call: sum(piece.num_rows for piece in x) for call, x in by_call.items()}

    def _items_in(self, call: int, stream: Stream) -> list[MediaItem]:
        items = self._index.encoded[call]
        return [
            x for x in items if stream not in MODALITIES_OF or x.modality in MODALITIES_OF[stream]
        ]

    def _cuts(
        self, sources: Sequence[_Source], stream: Stream, sizes: dict[int, int]
    ) -> Iterator[tuple[_Piece, ...]]:
        """Yield the ways in which these media may lie in their calls, the likeliest first."""
        # The V2 runner sorts a step's media by modality, and some towers pad all to one size.
        for is_sorted, is_padded in itertools.product((False, True), repeat=2):
            edges: list[_Edge] = []
            for call, item in sources:
                items = self._items_in(call, stream)
                items.sort(key=lambda x: x.modality if is_sorted else "")
                shares = [0, *itertools.accumulate(1 if is_padded else x.num_tokens for x in items)]
                for place in (items.index(item), items.index(item) + 1):
                    row = round(sizes[call] * shares[place] / max(1, shares[-1]))
                    edge = _Edge(call, row, is_estimate=0 < place < len(items))
                    if len(edges) % 2 == 0 and edges[-1:] == [edge]:
                        edges.pop()  # It follows the item before.
                    else:
                        edges.append(edge)
            yield from _shifted(edges, sizes)


def _shifted(edges: Sequence[_Edge], sizes: dict[int, int]) -> Iterator[tuple[_Piece, ...]]:
    """Yield the pieces between each two edges, with those that are estimates moved a little."""
    reach = _MAX_SHIFT if sum(x.is_estimate for x in edges) <= _MAX_SHIFTED_EDGES else 0
    shifts = sorted(range(-reach, reach + 1), key=abs)
    options = ([x.row + by for by in shifts] if x.is_estimate else [x.row] for x in edges)
    for rows in itertools.product(*options):
        pieces = tuple(map(_Piece, (x.call for x in edges[::2]), rows[::2], rows[1::2]))
        if all(0 <= x.start < x.stop <= sizes[x.call] for x in pieces):
            yield pieces


def _distance(place: _Place, calls: dict[int, Tensor], expected: Tensor) -> float:
    """The largest relative error among a few rows of each piece, its first and last included."""
    wanted = place.is_filled.nonzero().flatten().split([x.stop - x.start for x in place.pieces])
    errors = []
    for piece, rows in zip(place.pieces, wanted, strict=True):
        probed = torch.linspace(0, len(rows) - 1, _PROBED_ROWS).long()
        right = expected[rows[probed]]
        error = (calls[piece.call][piece.start + probed] - right).norm(dim=1)
        errors.append(error / right.norm(dim=1).clamp(min=1e-30))
    return float(torch.cat(errors).nan_to_num(torch.inf).max())


def _source_of(item: MediaItem, index: RecordingIndex) -> _Source | None:
    """The last time that these media were encoded before the request's tokens took them."""
    spans = [
        (call, span)
        for call, spans in enumerate(index.calls)
        for span in spans
        if span.request == item.request
    ]
    taking = [call for call, span in spans if span.start < item.stop]
    last = taking[-1] if taking else min((call for call, _ in spans), default=-1)
    found = [
        _Source(call, other)
        for call, items in index.encoded.items()
        for other in items
        if call <= last and other.identifier == item.identifier
    ]
    return max(found, key=lambda x: (x.call, x.item == item), default=None)
