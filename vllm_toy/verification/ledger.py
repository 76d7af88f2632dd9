"""The rows that a guided pass judged, by part. It keeps a few numbers per row, and no tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_toy.oracle.modules.replay import Meeting
from vllm_toy.oracle.modules.row_errors import Rows
from vllm_toy.reference.layout import PartId, PartKind, Point


@dataclass
class Entry:
    part: PartId
    pieces: dict[Point, list[Rows]] = field(default_factory=dict)

    def by_point(self) -> dict[Point, Rows]:
        joined = {point: Rows.joined(pieces) for point, pieces in self.pieces.items()}
        return {point: rows for point, rows in joined.items() if len(rows)}

    def rows(self) -> Rows:
        return Rows.joined([rows for pieces in self.pieces.values() for rows in pieces])


class Ledger:
    def __init__(self, rounding: float) -> None:
        self._rounding = rounding
        self._entries: dict[str, Entry] = {}
        self.met: dict[int, list[Point]] = {}  # By request: the points that both sides had.
        self.num_unjudged = 0  # Rows in which the reference itself is not finite.

    @property
    def entries(self) -> Sequence[Entry]:
        """In the order in which the parts ended."""
        return list(self._entries.values())

    def note(self, request: int, meeting: Meeting) -> None:
        self.met.setdefault(request, []).append(meeting.point)
        self.num_unjudged += int((~meeting.expected.isfinite().all(dim=1)).sum())
        for share in meeting.shares:
            entry = self._entries.pop(share.part.name, None) or Entry(share.part)
            self._entries[share.part.name] = entry
            if share.part.kind == PartKind.LAYER:  # It is more than the glue at the layer's input.
                entry.part = share.part
            rows = meeting.rows(request, self._rounding, share.rows)
            entry.pieces.setdefault(meeting.point, []).append(rows)
