"""What each module of a running model got and returned, in a temporary folder.

Keeping it on disk stops memory from growing with the layers. A large tensor is stored under its
hash, so one that several modules or ranks hold is stored once. A rank's small ones share a file. A
rank's index gains a line with each finished step, so the recording outlives an engine that dies.
"""

import contextlib
import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import torch
from torch import Tensor

FLOAT8_QUERY = "float8_query"  # A kernel's slot in place of "query", if that was quantised.
_KERNEL = "kernel/"
_OWN_FILE_BYTES = 2**17


class Span(NamedTuple):
    """Some of a request's tokens, as one call held them."""

    request: str
    start: int  # An encoder's rows have no positions, and follow each other.
    length: int  # 0 for all of an encoder's rows.


class StoredRows(NamedTuple):
    """One module's rows in one call."""

    call: int  # Its place in `RecordingIndex.calls`.
    file: str
    offset: int  # In bytes.
    dtype: str
    num_rows: int
    width: int


@dataclass
class Kernels:
    """One rank's attention kernels. They are recorded unless the modules show every row."""

    # By depth, what the model told each kernel that a token's path can lead through.
    scales: dict[int, float] = field(default_factory=dict)
    head_sizes: dict[int, tuple[int, int]] = field(default_factory=dict)  # Of K and of V.
    kv_copies: int = 1  # How many neighbouring ranks hold the same KV head.
    why_incomplete: str | None = None  # Why some layer has no such kernel.
    why_unseen: str | None = None  # Why tokens that ran inside a graph may have no rows.


def kernel_module(depth: int) -> str:
    """The name under which a kernel's tensors are recorded. Its slots are `AttentionTensor`s."""
    return f"{_KERNEL}{depth}"


@dataclass
class RecordingIndex:
    """One rank's model, and where the rows of each of its calls are stored."""

    rank: int
    decoder: str  # The path of the decoder's list of layers.
    stacks: dict[str, int]  # Every list of layers, and its length.
    norms: set[str] = field(default_factory=set)
    world_size: int = 1
    # Layers that skip a prompt's tokens. From them on, only steps of single tokens are recorded.
    skipping: set[str] = field(default_factory=set)
    is_eager: bool = True  # If not, only the kernels are recorded, and no module is described.
    kernels: Kernels = field(default_factory=Kernels)
    # A longer prompt without media has only a sample of its rows, and all its keys and values.
    whole_up_to: int | None = None
    calls: list[list[Span]] = field(default_factory=list)
    # By module, in the order of their first calls, and then by slot.
    pieces: dict[str, dict[str, list[StoredRows]]] = field(default_factory=dict)

    @property
    def modules(self) -> list[str]:
        """The model's modules that have rows, in the order of their first calls."""
        return [name for name in self.pieces if not name.startswith(_KERNEL)]


@dataclass
class _RecordedStep:
    """What one step adds to a `RecordingIndex`."""

    calls: list[list[Span]] = field(default_factory=list)
    pieces: list[tuple[str, str, StoredRows]] = field(default_factory=list)  # With module and slot.


class RecordingWriter:
    """Writes one rank's recording. Readers see what was written up to the last `end_step`."""

    def __init__(self, folder: Path, index: RecordingIndex) -> None:
        self._folder = folder
        self._rank = index.rank
        self._step = _RecordedStep()
        self._num_calls = 0
        self._shared_name = f"rank-{index.rank}.rows"
        self._shared_size = 0
        self._unwritten = bytearray()
        self._index_name = f"rank-{index.rank}.jsonl"
        self._append(self._index_name, msgspec.json.encode(index) + b"\n")

    def begin_call(self, spans: list[Span]) -> None:
        self._step.calls.append(spans)
        self._num_calls += 1

    def write(self, module: str, slot: str, rows: Tensor) -> None:
        """Add one module's rows of the current call: `[n, width]`, on the CPU."""
        data = rows.contiguous().view(torch.uint8).numpy()
        if data.nbytes < _OWN_FILE_BYTES:
            file = self._shared_name
            offset = self._shared_size + len(self._unwritten)
            self._unwritten += data.data
        else:
            file = hashlib.sha256(data.data).hexdigest()
            offset = 0
            if not (self._folder / file).exists():
                # Another rank must not find it half written.
                draft = self._folder / f"rank-{self._rank}.draft"
                draft.write_bytes(data.data)
                draft.replace(self._folder / file)
        dtype = str(rows.dtype).removeprefix("torch.")
        piece = StoredRows(self._num_calls - 1, file, offset, dtype, *rows.shape)
        self._step.pieces.append((module, slot, piece))

    def end_step(self) -> None:
        if not self._step.pieces:
            return
        self._append(self._shared_name, self._unwritten)
        self._shared_size += len(self._unwritten)
        self._unwritten = bytearray()
        self._append(self._index_name, msgspec.json.encode(self._step) + b"\n")
        self._step = _RecordedStep()

    def _append(self, name: str, data: bytes | bytearray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(data)


def _read_index(path: Path) -> RecordingIndex | None:
    """Read a rank's index, without a last line that was cut short. None if that was the first."""
    lines = path.read_bytes().split(b"\n")[:-1]
    if not lines:
        return None
    index = msgspec.json.decode(lines[0], type=RecordingIndex)
    for line in lines[1:]:
        step = msgspec.json.decode(line, type=_RecordedStep)
        index.calls += step.calls
        for module, slot, piece in step.pieces:
            index.pieces.setdefault(module, {}).setdefault(slot, []).append(piece)
    return index


class TokenRows(NamedTuple):
    """A request's rows at consecutive positions."""

    start: int
    rows: Tensor  # [n, width], in float32


@dataclass
class _Extent:
    start: int
    dtype: str
    width: int
    num_rows: int = 0
    data: bytearray = field(default_factory=bytearray)

    def goes_on_with(self, span: Span, piece: StoredRows) -> bool:
        is_alike = (piece.dtype, piece.width) == (self.dtype, self.width)
        return is_alike and span.start == self.start + self.num_rows

    def as_stretch(self) -> TokenRows:
        values = torch.frombuffer(self.data, dtype=getattr(torch, self.dtype))
        return TokenRows(self.start, values.view(self.num_rows, self.width).float())


class Recording:
    """Reads one rank's recording."""

    def __init__(self, folder: Path, index: RecordingIndex) -> None:
        self._folder = folder
        self.index = index
        # By request and call: its spans there, each with the rows that come before it.
        self._spans: dict[str, dict[int, list[tuple[int, Span]]]] = defaultdict(dict)
        for call, spans in enumerate(index.calls):
            first = 0
            for span in spans:
                self._spans[span.request].setdefault(call, []).append((first, span))
                first += span.length

    @classmethod
    def all_in(cls, folder: Path) -> list["Recording"]:
        """The folder's recordings, by rank. Fewer than `index.world_size` means some are lost."""
        indexes = filter(None, map(_read_index, folder.glob("rank-*.jsonl")))
        return [cls(folder, index) for index in sorted(indexes, key=lambda index: index.rank)]

    def stretches(self, module: str, slot: str, request: str) -> list[TokenRows]:
        """A request's rows in one slot, in the order computed. Consecutive ones are joined."""
        found: list[_Extent] = []
        spans = self._spans.get(request, {})
        with contextlib.ExitStack() as stack:
            files: dict[str, BinaryIO] = {}
            for piece in self.index.pieces.get(module, {}).get(slot, ()):
                row_bytes = piece.width * getattr(torch, piece.dtype).itemsize
                for first, span in spans.get(piece.call, ()):
                    if not found or not found[-1].goes_on_with(span, piece):
                        found.append(_Extent(span.start, piece.dtype, piece.width))
                    if piece.file not in files:
                        path = f"{self._folder}/{piece.file}"
                        files[piece.file] = stack.enter_context(open(path, "rb", buffering=0))
                    length = span.length or piece.num_rows
                    files[piece.file].seek(piece.offset + first * row_bytes)
                    found[-1].data += files[piece.file].read(length * row_bytes)
                    found[-1].num_rows += length
        return [extent.as_stretch() for extent in found]
