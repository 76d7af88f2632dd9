"""Where a worker keeps what it has recorded, until the driver fetches it.

The file has no name, so nothing is left of it if the worker is killed.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import msgspec
import torch
from torch import Tensor

from vllm_toy.trace.recording import (
    ByteRange,
    Dtype,
    MediaItem,
    Place,
    Span,
    Step,
    StoredRows,
    write_at,
)

_DIGEST_BYTES = 16


class SpooledStep(NamedTuple):
    """A step whose offsets are the spool's."""

    step: Step
    digests: list[bytes]  # Of each piece, so that the driver fetches only those that it lacks.


class Spool:
    """Holds one worker's steps. Each method may raise `OSError`."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        self._finished: list[ByteRange] = []
        self._begin_step()

    def _begin_step(self) -> None:
        self._calls: dict[tuple[Span, ...], int] = {}
        self._pieces: list[tuple[str, str, StoredRows]] = []
        self._digests: list[bytes] = []
        self._media: dict[str, list[MediaItem]] = {}
        self._encoded: list[MediaItem] = []
        self._offsets: dict[bytes, int] = {}  # One module's output is the next one's input.

    def note_media(self, media: dict[str, list[MediaItem]], encoded: list[MediaItem]) -> None:
        """Say which media the step's requests have, and which of them it encodes."""
        self._media = media
        self._encoded = encoded

    def write(
        self, spans: Sequence[Span], module: str, slot: str, rows: Tensor, is_shard: bool = False
    ) -> None:
        """Add one module's rows for these tokens: `[n, width]`, on the CPU."""
        data = rows.contiguous().view(torch.uint8).numpy().reshape(-1).data
        digest = hashlib.sha256(data).digest()[:_DIGEST_BYTES]
        if digest not in self._offsets:
            self._offsets[digest], _ = self._append(data)
        call = self._calls.setdefault(tuple(spans), len(self._calls))
        dtype = cast(Dtype, str(rows.dtype).removeprefix("torch."))
        num_rows, width = rows.shape
        piece = StoredRows(call, self._offsets[digest], dtype, num_rows, width, is_shard)
        self._pieces.append((module, slot, piece))
        self._digests.append(digest)

    def end_step(self) -> None:
        if self._pieces:
            calls = [list(spans) for spans in self._calls]
            step = Step(self._place, calls, self._pieces, self._media, self._encoded)
            line = msgspec.json.encode(SpooledStep(step, self._digests)) + b"\n"
            self._finished.append(self._append(line))
            self._begin_step()

    def take(self, count: int) -> list[ByteRange]:
        """Return where the next finished steps lie, each as a line of JSON.

        The steps of earlier calls must have been read by now, since their room may be freed.
        """
        if not self._finished and not self._pieces:
            self._file.truncate(0)
            self._size = 0
        taken, self._finished = self._finished[:count], self._finished[count:]
        return taken

    def read(self, ranges: Iterable[ByteRange]) -> bytes:
        return b"".join(os.pread(self._file.fileno(), length, offset) for offset, length in ranges)

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes | memoryview) -> ByteRange:
        offset = self._size
        write_at(self._file, offset, data)
        self._size += len(data)
        return offset, len(data)
