"""What each module of a running model got and returned, as a folder of five files.

`rows` holds the tensors' bytes, `index.jsonl` a line for each worker and each of its steps,
`draws.jsonl` the evidence on the sampler, and `media.jsonl` what the engine made of each picture,
video and sound. They only grow. `seal.json` gives the length and checksum of what is complete in
them, so a recording outlives an engine that dies, and a damaged copy is never taken for a faulty
device. No file names another.
"""

import bisect
import contextlib
import os
import stat
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, NamedTuple, TypeVar, get_args

import msgspec
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.sampler.records import Evidence
from vllm_toy.trace.media import RecordedMedia

T = TypeVar("T")
FLOAT8_QUERY = "float8_query"  # A kernel's slot in place of "query", if that was quantised.
_KERNEL = "kernel/"
_ROWS = "rows"
_INDEX = "index.jsonl"
_DRAWS = "draws.jsonl"
_MEDIA = "media.jsonl"
_OPTIONAL = (_DRAWS, _MEDIA)  # Earlier releases did not record them.
_SEAL = "seal.json"
_BLOCK_BYTES = 2**20
_SMALL_FILE_BYTES = 2**16
_NO_REQUEST = ""

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**26)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**26)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
]
_ITEM_BYTES = {name: getattr(torch, name).itemsize for name in get_args(Dtype)}
ByteRange = tuple[int, int]  # An offset and a length.


class Span(NamedTuple):
    """Some of a request's tokens, as one call held them."""

    request: str
    start: _Tokens  # An encoder's rows have no positions, and follow each other.
    length: _Tokens  # 0 for all of the encoders' rows in a step, whatever their requests.


class MediaItem(NamedTuple):
    """One picture, video or sound of a request, as the scheduler describes it."""

    request: str
    identifier: str  # Its key in the encoder cache.
    modality: str
    stop: _Tokens  # The position after its placeholders.
    num_tokens: _Tokens  # How many of those get a tower's result.


class StoredRows(msgspec.Struct, array_like=True, gc=False):
    """One module's rows in one call."""

    call: _Count  # Its place in `Step.calls`, and once read, in `RecordingIndex.calls`.
    offset: _Count  # In bytes.
    dtype: Dtype
    num_rows: _Tokens
    width: _Size
    is_shard: bool  # The tensor-parallel ranks split the call's tokens, and this is one's share.

    @property
    def row_bytes(self) -> int:
        return self.width * _ITEM_BYTES[self.dtype]

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes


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
    """One tensor-parallel rank's model, and where the rows of each of its calls are stored."""

    rank: int
    decoder: str  # The path of the decoder's list of layers.
    stacks: dict[str, int]  # Every list of layers, and its length.
    norms: set[str] = field(default_factory=set)
    world_size: int = 1  # The number of tensor-parallel ranks.
    # Layers that skip a prompt's tokens. From them on, only steps of single tokens are recorded.
    skipping: set[str] = field(default_factory=set)
    is_eager: bool = True  # If not, only the kernels are recorded, and no module is described.
    kernels: Kernels = field(default_factory=Kernels)
    # A longer prompt without media has only a sample of its rows, and all its keys and values.
    whole_up_to: int | None = None
    # Those of all workers. Spans name no request if some stage or rank lacks any of its tokens.
    calls: list[list[Span]] = field(default_factory=list)
    # By module, in the order of the forward pass, then by slot, and then in the order of `calls`.
    pieces: dict[str, dict[str, list[StoredRows]]] = field(default_factory=dict)
    media: dict[str, list[MediaItem]] = field(default_factory=dict)  # By request, in its order.
    encoded: dict[int, list[MediaItem]] = field(default_factory=dict)  # By a call of the encoders.

    @property
    def modules(self) -> list[str]:
        """The model's modules that have rows, in the order of their first calls."""
        return [name for name in self.pieces if not name.startswith(_KERNEL)]


class Place(NamedTuple):
    """Where a worker stands in its engine."""

    replica: int = 0  # Data-parallel.
    stage: int = 0  # In the pipeline.
    rank: int = 0  # Tensor-parallel.

    def __str__(self) -> str:
        return f"rank {self.rank} of stage {self.stage} in replica {self.replica}"


class Header(msgspec.Struct, tag=True):
    """One worker's share of the model. It comes before that worker's steps."""

    place: Place
    num_stages: _Size
    index: RecordingIndex  # Without calls or pieces.


class Step(msgspec.Struct, tag=True):
    """What one worker recorded in one step."""

    place: Place
    calls: list[list[Span]]
    pieces: list[tuple[str, str, StoredRows]]  # With module and slot.
    media: dict[str, list[MediaItem]] = {}  # Of the requests whose prompts it works on.
    encoded: list[MediaItem] | None = None  # What the encoders' rows are of, in the order asked.


@dataclass(frozen=True)
class Draws:
    """Some of the tokens that one data-parallel replica sampled, in the order drawn."""

    replica: int
    evidence: Sequence[Evidence] = ()
    why_unseen: str | None = None  # Why the replica's sampler was not tapped, if so.


class _Written(NamedTuple):
    size: _Count = 0
    crc32: _Count = 0

    def plus(self, data: bytes) -> "_Written":
        return _Written(self.size + len(data), zlib.crc32(data, self.crc32))


def write_at(file: BinaryIO, offset: int, data: bytes | memoryview) -> None:
    """Write all of `data` without a buffer, so that a full disk fails here and never later."""
    rest = memoryview(data)
    while rest:
        count = os.pwrite(file.fileno(), rest, offset)
        offset += count
        rest = rest[count:]


def in_blocks(ranges: Iterable[ByteRange], block_bytes: int) -> Iterator[list[ByteRange]]:
    """Cut the ranges into lists of `block_bytes` each, and a last one. Neighbours are joined."""
    block: list[ByteRange] = []
    room = block_bytes
    for offset, length in ranges:
        while length:
            taken = min(length, room)
            start = block.pop()[0] if block and sum(block[-1]) == offset else offset
            offset += taken
            length -= taken
            room -= taken
            block.append((start, offset - start))
            if not room:
                yield block
                block, room = [], block_bytes
    if block:
        yield block


class FolderWriter:
    """Writes a recording. Readers see what was added up to the last `seal`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = dict.fromkeys((_ROWS, _INDEX, *_OPTIONAL), _Written())
        for name in self._written:
            self._write(name, 0, b"", os.O_TRUNC)
        self.seal()

    @property
    def rows_bytes(self) -> int:
        """The offset that the next rows will have."""
        return self._written[_ROWS].size

    def add_rows(self, data: bytes) -> None:
        self._append(_ROWS, data)

    def add_lines(self, lines: Sequence[Header] | Sequence[Step]) -> None:
        self._append(_INDEX, msgspec.json.Encoder().encode_lines(lines))

    def add_draws(self, line: bytes) -> None:
        """Add one `Draws`, as a line of JSON."""
        self._append(_DRAWS, line)

    def add_media(self, line: bytes) -> None:
        """Add one `RecordedMedia`, as a line of JSON."""
        self._append(_MEDIA, line)

    def seal(self) -> None:
        draft = f"{_SEAL}.draft"
        self._write(draft, 0, msgspec.json.encode(self._written), os.O_TRUNC)
        (self._folder / draft).replace(self._folder / _SEAL)

    def _append(self, name: str, data: bytes) -> None:
        self._write(name, self._written[name].size, data)
        self._written[name] = self._written[name].plus(data)

    def _write(self, name: str, offset: int, data: bytes, flags: int = 0) -> None:
        flags |= os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(self._folder / name, flags, 0o600), "wb", buffering=0) as file:
            write_at(file, offset, data)


class _File:
    """One file of a recording. It stays open for as long as something may read it."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / name
        if self._path.is_symlink():
            raise self.damaged("is a link, which may leave the folder")
        with self._reading():
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise self.damaged("is not a plain file")

    def damaged(self, how: str) -> InputError:
        path = self._path
        return InputError(f"the recording in {path.parent} is damaged: {path.name} {how}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.damaged(f"cannot be read ({error.strerror or error})") from None

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            if isinstance(error, InputError):
                raise
            raise self.damaged(f"is not as verify writes it ({error})") from None

    def read(self, ranges: Sequence[ByteRange]) -> bytearray:
        with self._reading():
            data = bytearray().join([os.pread(self._descriptor, n, at) for at, n in ranges])
        if len(data) != sum(length for _, length in ranges):
            raise self.damaged("was cut short")
        return data

    def start(self) -> bytearray:
        """Return all of a small file."""
        return self.read([(0, min(_SMALL_FILE_BYTES, os.fstat(self._descriptor).st_size))])

    def blocks(self, size: int) -> Iterator[bytearray]:
        return map(self.read, in_blocks([(0, size)], _BLOCK_BYTES))

    def lines(self, size: int) -> Iterator[bytearray]:
        rest = bytearray()
        for block in self.blocks(size):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines

    def require(self, written: _Written | None) -> int:
        """Check the file against its entry in the seal, and return its sealed size."""
        crc32 = 0
        for block in self.blocks(written.size if written else 0):
            crc32 = zlib.crc32(block, crc32)
        if written is None or crc32 != written.crc32:
            raise self.damaged(f"does not match its checksum in {_SEAL}")
        return written.size


def _read_seal(folder: Path) -> dict[str, _Written] | None:
    """What is complete in each file. None if nothing was recorded into the folder."""
    if not any(os.path.lexists(folder / name) for name in (_SEAL, _INDEX, _ROWS)):
        return None
    seal = _File(folder, _SEAL)
    with seal.decoding():
        written = msgspec.json.decode(seal.start(), type=dict[str, _Written])
    for name in _OPTIONAL:
        if name not in written and os.path.lexists(folder / name):
            raise seal.damaged(f"does not list {name}")
    return written


def read_indexes(folder: Path) -> list[RecordingIndex]:
    """What each rank recorded. The rows, which may fill gigabytes, are neither read nor checked."""
    written = _read_seal(folder)
    if written is None:
        return []
    lines = _File(folder, _INDEX)
    merger = _Merger(written[_ROWS].size if _ROWS in written else 0)
    decoder = msgspec.json.Decoder(Header | Step)
    with lines.decoding():
        for line in lines.lines(lines.require(written.get(_INDEX))):
            merger.add(decoder.decode(line))
    return merger.indexes()


def read_draws(folder: Path) -> list[Draws]:
    """The folder's evidence on the sampler. Raises `InputError` if a file is damaged."""
    return _read_lines(folder, _DRAWS, Draws)


def read_media(folder: Path) -> list[RecordedMedia]:
    """The media that the workers got. Raises `InputError` if a file is damaged."""
    return _read_lines(folder, _MEDIA, RecordedMedia)


def _read_lines(folder: Path, name: str, kind: type[T]) -> list[T]:
    written = _read_seal(folder) or {}
    if name not in written:
        return []
    file = _File(folder, name)
    decoder = msgspec.json.Decoder(kind, strict=False)  # So that "inf" is a number.
    with file.decoding():
        return [decoder.decode(line) for line in file.lines(file.require(written[name]))]


class _Merger:
    """Joins the workers' lines into one index for each tensor-parallel rank."""

    def __init__(self, rows_bytes: int) -> None:
        self._rows_bytes = rows_bytes
        self._headers: dict[Place, Header] = {}
        self._num_steps: Counter[Place] = Counter()
        self._calls: dict[tuple[int, tuple[Span, ...]], int] = {}  # By step and spans: a number.
        self._stages: dict[str, int] = {}  # By module, in the order of their first calls.
        # By module and slot, and then by rank. The ranks' shards are all under None.
        self._pieces: dict[tuple[str, str], dict[int | None, list[StoredRows]]] = {}
        # By request and worker, a bit for each position that was recorded.
        self._positions: dict[str, dict[Place, int]] = defaultdict(lambda: defaultdict(int))
        self._media: dict[str, list[MediaItem]] = {}
        self._encoded: dict[int, list[MediaItem]] = {}

    def add(self, line: Header | Step) -> None:
        if isinstance(line, Header):
            self._headers[line.place] = line
            return
        if line.place not in self._headers:
            raise ValueError(f"{line.place} has no header")
        self._num_steps[line.place] += 1
        keys = [(self._num_steps[line.place], tuple(spans)) for spans in line.calls]
        calls = [self._calls.setdefault(key, len(self._calls)) for key in keys]
        lengths = [sum(span.length for span in spans) for spans in line.calls]
        for span in (span for spans in line.calls for span in spans):
            self._positions[span.request][line.place] |= ((1 << span.length) - 1) << span.start
        self._media |= line.media
        for call, spans, length in zip(calls, line.calls, lengths, strict=True):
            if spans and not length and call not in self._encoded:
                self._encoded[call] = line.encoded or self._unlisted(spans[0].request, call)
        for module, slot, piece in line.pieces:
            fits_call = piece.call < len(calls) and lengths[piece.call] in (0, piece.num_rows)
            if not fits_call or piece.offset + piece.num_bytes > self._rows_bytes:
                raise ValueError("it lists rows that are not there")
            piece.call = calls[piece.call]
            self._stages.setdefault(module, line.place.stage)
            by_rank = self._pieces.setdefault((module, slot), {})
            by_rank.setdefault(None if piece.is_shard else line.place.rank, []).append(piece)

    def _unlisted(self, request: str, call: int) -> list[MediaItem]:
        """Earlier releases listed no media, and recorded only pictures that had a step alone."""
        item = MediaItem(request, f"call {call}", "image", stop=2**26, num_tokens=1)
        self._media.setdefault(request, []).append(item)
        return [item]

    def indexes(self) -> list[RecordingIndex]:
        """Return the index of each rank that has every stage."""
        if not self._headers:
            return []
        first = next(iter(self._headers.values()))
        num_workers = first.num_stages * first.index.world_size
        whole = {
            request
            for request, by_worker in self._positions.items()
            if len(by_worker) == num_workers and len(set(by_worker.values())) == 1
        }
        calls = [
            [x if x.request in whole else x._replace(request=_NO_REQUEST) for x in spans]
            for _, spans in self._calls
        ]
        by_rank: dict[int, dict[int, RecordingIndex]] = defaultdict(dict)
        for place, header in sorted(self._headers.items()):
            by_rank[place.rank].setdefault(place.stage, header.index)
        return [
            replace(
                _of_all_stages(stages),
                calls=calls,
                pieces=self._pieces_of(rank),
                media=self._media,
                encoded=self._encoded,
            )
            for rank, stages in sorted(by_rank.items())
            if len(stages) == first.num_stages
        ]

    def _pieces_of(self, rank: int) -> dict[str, dict[str, list[StoredRows]]]:
        order = sorted(self._stages, key=self._stages.__getitem__)
        found: dict[str, dict[str, list[StoredRows]]] = {module: {} for module in order}
        for (module, slot), by_rank in self._pieces.items():
            # Every rank is given all shards. A call of one token does not look split, but then
            # only the first rank has the token, and the others have padding.
            owners = (None, 0) if None in by_rank else (rank,)
            pieces = [piece for owner in owners for piece in by_rank.get(owner, ())]
            if pieces:
                found[module][slot] = sorted(pieces, key=_CALL)
        return {module: slots for module, slots in found.items() if slots}


_CALL = attrgetter("call")


def _of_all_stages(by_stage: dict[int, RecordingIndex]) -> RecordingIndex:
    stages = [index for _, index in sorted(by_stage.items())]
    kernels = [index.kernels for index in stages]
    scales = {depth: scale for each in kernels for depth, scale in each.scales.items()}
    reasons = [each.why_incomplete for each in kernels]
    if len(scales) < sum(len(each.scales) for each in kernels):
        reasons.append("the stages of the pipeline number their layers alike")
    return replace(
        stages[0],
        stacks={path: length for index in stages for path, length in index.stacks.items()},
        norms={path for index in stages for path in index.norms},
        skipping={path for index in stages for path in index.skipping},
        is_eager=all(index.is_eager for index in stages),
        kernels=replace(
            kernels[0],
            scales=scales,
            head_sizes={depth: x for each in kernels for depth, x in each.head_sizes.items()},
            why_incomplete=next(filter(None, reasons), None),
            why_unseen=next(filter(None, (each.why_unseen for each in kernels)), None),
        ),
    )


class TokenRows(NamedTuple):
    """A request's rows at consecutive positions."""

    start: int
    rows: Tensor  # [n, width], in float32


@dataclass(slots=True)
class _Extent:
    start: int
    dtype: str
    width: int
    num_rows: int = 0
    ranges: list[ByteRange] = field(default_factory=list)

    def goes_on_with(self, span: Span, piece: StoredRows) -> bool:
        is_alike = piece.dtype == self.dtype and piece.width == self.width
        return is_alike and span.start == self.start + self.num_rows

    def read(self, file: _File) -> TokenRows:
        values = torch.empty(self.num_rows * self.width, dtype=torch.float32, device="cpu")
        done = 0
        for block in in_blocks(self.ranges, _BLOCK_BYTES):
            stored = torch.frombuffer(file.read(block), dtype=getattr(torch, self.dtype))
            values[done : done + len(stored)] = stored
            done += len(stored)
        return TokenRows(self.start, values.view(self.num_rows, self.width))


# By request and call: its spans there, each with the number of rows that come before it.
_SpansByRequest = dict[str, dict[int, list[tuple[int, Span]]]]


class Recording:
    """Reads what one tensor-parallel rank recorded, in every stage and replica."""

    def __init__(self, rows: _File, index: RecordingIndex, spans: _SpansByRequest) -> None:
        self._rows = rows
        self.index = index
        self._spans = spans

    @classmethod
    def all_in(cls, folder: Path) -> list["Recording"]:
        """The folder's recordings, by rank. Fewer than `index.world_size` means some are lost.

        Raises `InputError` if a file is damaged.
        """
        written = _read_seal(folder)
        if written is None:
            return []
        rows = _File(folder, _ROWS)
        for name in (x for x in _OPTIONAL if x in written):
            _File(folder, name).require(written[name])
        rows.require(written.get(_ROWS))
        indexes = read_indexes(folder)
        by_request: _SpansByRequest = defaultdict(dict)
        for call, spans in enumerate(indexes[0].calls if indexes else ()):
            first = 0
            for span in spans:
                by_request[span.request].setdefault(call, []).append((first, span))
                first += span.length
        return [cls(rows, index, by_request) for index in indexes]

    def encoder_pieces(self, module: str, slot: str, call: int) -> list[StoredRows]:
        """Where a slot's rows of one of `index.encoded` are. A step may run a tower many times."""
        return [x for x in self.index.pieces.get(module, {}).get(slot, ()) if x.call == call]

    def encoder_rows(self, module: str, slot: str, call: int) -> Tensor:
        """Those rows, one piece after the other: `[n, width]`, in float32."""
        extents = (
            _Extent(0, x.dtype, x.width, x.num_rows, [(x.offset, x.num_bytes)])
            for x in self.encoder_pieces(module, slot, call)
        )
        return torch.cat([extent.read(self._rows).rows for extent in extents])

    def stretches(self, module: str, slot: str, request: str) -> list[TokenRows]:
        """A request's rows in one slot, in the order computed. Consecutive ones are joined."""
        spans = self._spans.get(request)
        pieces = self.index.pieces.get(module, {}).get(slot)
        if not spans or not pieces:
            return []
        begin = bisect.bisect_left(pieces, next(iter(spans)), key=_CALL)
        end = bisect.bisect_right(pieces, next(reversed(spans)), key=_CALL)
        found: list[_Extent] = []
        for piece in pieces[begin:end]:
            for first, span in spans.get(piece.call, ()):
                if not found or not found[-1].goes_on_with(span, piece):
                    found.append(_Extent(span.start, piece.dtype, piece.width))
                length = span.length or piece.num_rows
                row_bytes = piece.row_bytes
                found[-1].ranges.append((piece.offset + first * row_bytes, length * row_bytes))
                found[-1].num_rows += length
        return [extent.read(self._rows) for extent in found]
