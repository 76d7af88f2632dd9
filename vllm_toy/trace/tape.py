"""What each module of a running model got and returned, in a temporary folder.

It is on disk so that memory does not grow with the layers. A tensor is stored under its hash, so
one that several modules or ranks hold is stored once.
"""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor


class Span(NamedTuple):
    """Some of a request's tokens, as one call held them."""

    request: str
    start: int  # A tower's rows have no positions, and follow each other.
    length: int  # 0 for all of a tower's rows.


class Piece(NamedTuple):
    """One module's rows in one call."""

    call: int  # Its place in `Index.calls`.
    digest: str
    dtype: str
    num_rows: int
    width: int


@dataclass
class Index:
    rank: int
    decoder: str  # The path of the decoder's list of layers.
    stacks: dict[str, int]  # Every list of layers, and its length.
    norms: set[str] = field(default_factory=set)
    calls: list[list[Span]] = field(default_factory=list)
    # By module, in the order of their first calls, and then by slot.
    pieces: dict[str, dict[str, list[Piece]]] = field(default_factory=dict)


class TapeWriter:
    def __init__(self, folder: Path, index: Index) -> None:
        self._folder = folder
        self._index = index

    def begin_call(self, spans: list[Span]) -> None:
        self._index.calls.append(spans)

    def write(self, module: str, slot: str, rows: Tensor) -> None:
        """`rows` is `[n, width]`, on the CPU."""
        data = rows.contiguous().view(torch.uint8).numpy()
        digest = hashlib.sha256(data.data).hexdigest()
        path = self._folder / digest
        if not path.exists():  # If two ranks both get here, they write the same bytes.
            data.tofile(path)
        dtype = str(rows.dtype).removeprefix("torch.")
        piece = Piece(len(self._index.calls) - 1, digest, dtype, *rows.shape)
        self._index.pieces.setdefault(module, {}).setdefault(slot, []).append(piece)

    def close(self) -> None:
        path = self._folder / f"rank-{self._index.rank}.json"
        path.write_bytes(msgspec.json.encode(self._index))


class Stretch(NamedTuple):
    start: int
    rows: Tensor  # [n, width], in float32


class Tape:
    """One rank's."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self.index = msgspec.json.decode(path.read_bytes(), type=Index)

    @classmethod
    def all_in(cls, folder: Path) -> list["Tape"]:
        return sorted(map(cls, folder.glob("rank-*.json")), key=lambda tape: tape.index.rank)

    def stretches(self, module: str, slot: str, request: str) -> list[Stretch]:
        """In the order in which they were computed."""
        found = []
        for piece in self.index.pieces.get(module, {}).get(slot, ()):
            offset = 0
            for span in self.index.calls[piece.call]:
                length = span.length or piece.num_rows
                if span.request == request:
                    found.append(Stretch(span.start, self._read(piece, offset, length)))
                offset += length
        return found

    def _read(self, piece: Piece, first: int, count: int) -> Tensor:
        path = str(self._folder / piece.digest)
        size = piece.num_rows * piece.width
        rows = torch.from_file(path, size=size, dtype=getattr(torch, piece.dtype))
        return rows.view(-1, piece.width)[first : first + count].to(torch.float32, copy=True)
