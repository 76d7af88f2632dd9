"""Our own copy of one request's K and V in one layer, and what a step is to do with it."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.requests import Segment


@dataclass(eq=False)
class KVHistory:
    """The K and V that one layer's kernel has received for one request, on the host."""

    kv_heads: slice
    # After this many checks it gives way to a new request.
    patience: float = 0
    from_cache: bool = False  # Its first tokens were computed before we followed it.
    length: int = 0
    nbytes: int = 0
    # Pieces, each [tokens, kv_heads, D]. They never change, so a job can share them.
    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)

    def append(self, piece: KV) -> None:
        self.keys.append(piece.key)
        self.values.append(piece.value)
        self.length += len(piece.key)
        self.nbytes += piece.key.nbytes + piece.value.nbytes

    def rewind(self, length: int) -> list[KV]:
        """Give up the tokens from position `length` on, and return them in order."""
        removed = []
        while self.length > length:
            piece = KV(self.keys.pop(), self.values.pop())
            self.length -= len(piece.key)
            self.nbytes -= piece.key.nbytes + piece.value.nbytes
            kept = max(0, length - self.length)
            if kept:
                self.append(KV(piece.key[:kept], piece.value[:kept]))
            removed.append(KV(piece.key[kept:], piece.value[kept:]))
        return removed[::-1]

    def drop_rejected(self, segment: Segment) -> None:
        """Remove the drafts that are known by now to have been rejected. Call before a step."""
        if segment.stale:
            later = self.rewind(segment.stale.stop)
            self.rewind(segment.stale.start)
            for piece in later:
                self.append(piece)
        if segment.start >= segment.request.prompt_length:
            self.rewind(segment.start)


class Progress(enum.Enum):
    """How far a task has come in the step under way."""

    PLANNED = enum.auto()
    ARRIVED = enum.auto()  # Its call has begun.
    SETTLED = enum.auto()  # Carried out, or counted as skipped.


@dataclass(eq=False)
class LayerTask:
    """What one layer is to do with a segment: add it to a history, and check `rows` if set."""

    segment: Segment
    history: KVHistory
    rows: range | None = None  # Within the segment.
    kv_heads: slice = field(default_factory=lambda: slice(0))  # Those whose query heads to check.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    progress: Progress = Progress.PLANNED
    is_asked: bool = False  # The request asked to be checked in full.


class PlacedTask(NamedTuple):
    """A task whose tokens are in the call under way."""

    task: LayerTask
    offset: int  # Of its segment, among the call's flattened tokens.

    @property
    def tokens(self) -> slice:
        return slice(self.offset, self.offset + self.task.segment.length)

    @property
    def rows(self) -> slice:
        """The tokens to check."""
        rows = self.task.rows
        assert rows is not None
        return slice(self.offset + rows.start, self.offset + rows.stop)
