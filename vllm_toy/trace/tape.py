"""What each module of a running model got and returned, in a temporary folder.

It is on disk so that memory does not grow with the layers. A large tensor is stored under its
hash, so one that several modules or ranks hold is stored once. A rank's small ones share a file.
"""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

_OWN_FILE_BYTES = 2**17


class Span(NamedTuple):
    """Some of a request's tokens, as one call held them."""

    request: str
    start: int  # A tower's rows have no positions, and follow each other.
    length: int  # 0 for all of a tower's rows.


class Piece(NamedTuple):
    """One module's rows in one call."""

    call: int  # Its place in `Index.calls`.
    file: str
    offset: int  # In bytes.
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
        self._shared_name = f"rank-{index.rank}.rows"
        self._shared = (folder / self._shared_name).open("wb")

    def begin_call(self, spans: list[Span]) -> None:
        self._index.calls.append(spans)

    def write(self, module: str, slot: str, rows: Tensor) -> None:
        """`rows` is `[n, width]`, on the CPU."""
        data = rows.contiguous().view(torch.uint8).numpy()
        if data.nbytes < _OWN_FILE_BYTES:
            file = self._shared_name
            offset = self._shared.tell()
            self._shared.write(data.data)
        else:
            file = hashlib.sha256(data.data).hexdigest()
            offset = 0
            path = self._folder / file
            if not path.exists():  # If two ranks both get here, they write the same bytes.
                data.tofile(path)
        dtype = str(rows.dtype).removeprefix("torch.")
        piece = Piece(len(self._index.calls) - 1, file, offset, dtype, *rows.shape)
        self._index.pieces.setdefault(module, {}).setdefault(slot, []).append(piece)

    def close(self) -> None:
        self._shared.close()
        path = self._folder / f"rank-{self._index.rank}.json"
        path.write_bytes(msgspec.json.encode(self._index))


class Stretch(NamedTuple):
    start: int
    rows: Tensor  # [n, width], in float32


@dataclass
class _Extent:
    start: int
    dtype: str
    width: int
    num_rows: int = 0
    data: bytearray = field(default_factory=bytearray)

    def goes_on_with(self, span: Span, piece: Piece) -> bool:
        is_alike = (piece.dtype, piece.width) == (self.dtype, self.width)
        return is_alike and span.start == self.start + self.num_rows

    def as_stretch(self) -> Stretch:
        values = torch.frombuffer(self.data, dtype=getattr(torch, self.dtype))
        return Stretch(self.start, values.view(self.num_rows, self.width).float())


class Tape:
    """One rank's."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        self.index = msgspec.json.decode(path.read_bytes(), type=Index)

    @classmethod
    def all_in(cls, folder: Path) -> list["Tape"]:
        return sorted(map(cls, folder.glob("rank-*.json")), key=lambda tape: tape.index.rank)

    def stretches(self, module: str, slot: str, request: str) -> list[Stretch]:
        """In the order in which they were computed. Those that follow each other come as one."""
        found: list[_Extent] = []
        for piece in self.index.pieces.get(module, {}).get(slot, ()):
            first = 0
            for span in self.index.calls[piece.call]:
                length = span.length or piece.num_rows
                if span.request == request:
                    if not found or not found[-1].goes_on_with(span, piece):
                        found.append(_Extent(span.start, piece.dtype, piece.width))
                    found[-1].data += self._read(piece, first, length)
                    found[-1].num_rows += length
                first += length
        return [extent.as_stretch() for extent in found]

    def _read(self, piece: Piece, first: int, count: int) -> bytes:
        row_bytes = piece.width * getattr(torch, piece.dtype).itemsize
        with open(f"{self._folder}/{piece.file}", "rb") as file:
            file.seek(piece.offset + first * row_bytes)
            return file.read(count * row_bytes)
