"""One worker's run directory: append-only files under a cap that all runs of a trace share."""

import contextlib
import enum
import os
import tempfile
import time
from pathlib import Path

from vllm_toy.errors import InputError
from vllm_toy.trace.parts import PARTS, PASSES, PartList, Pass
from vllm_toy.trace.schema import MANIFEST, RECORDS, STATUS, Manifest, Record, Status, to_line

_REMEASURE_SECONDS = 60


class Priority(float, enum.Enum):
    """The share of the cap past which a write is refused. The rest is kept for higher ones."""

    EXTRA = 0.5
    ROUTINE = 0.75
    FAILURE = 0.85
    FIRST_FAILURE = 0.95


def prepare_directory(path: str | os.PathLike[str]) -> None:
    """Create a trace directory, or say why nothing could be written there."""
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write a trace to {path}: {reason}") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class TraceWriter:
    """Not thread-safe. Files are opened per write, so a deleted directory raises `OSError`."""

    def __init__(self, root: str | os.PathLike[str], manifest: Manifest, max_bytes: int) -> None:
        prepare_directory(root)
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(manifest.started))
        prefix = f"run-{started}-rank{manifest.rank}-"
        # mkdtemp never reuses a name, and makes the directory private.
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
        self._max_bytes = max_bytes
        self._files = 0
        self._replace(MANIFEST, to_line(manifest))
        self._measure()

    def _measure(self) -> None:
        self._used = 0
        self._unmeasured = 0
        self._measured_at = time.monotonic()
        for file in self.path.parent.glob("run-*/*"):
            with contextlib.suppress(FileNotFoundError):  # Other workers replace their status.
                self._used += file.stat().st_size

    def has_room(self, size: int, priority: Priority) -> bool:
        # Other workers write too, and an operator may have deleted old runs.
        stale = time.monotonic() - self._measured_at > _REMEASURE_SECONDS
        if self._used + size > priority * self._max_bytes and not stale:
            return False
        if stale or self._unmeasured + size > self._max_bytes / 200:
            self._measure()
        return self._used + size <= priority * self._max_bytes

    def _append(self, name: str, data: bytes) -> None:
        path = self.path / name
        size = path.stat().st_size if path.exists() else 0
        try:
            with open(path, "ab", opener=_private) as file:
                file.write(data)
        except OSError:
            # On a full disk, half a line would end up in the middle of the file.
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise
        self._used += len(data)
        self._unmeasured += len(data)

    def _replace(self, name: str, data: bytes) -> None:
        draft = self.path / f"{name}.part"
        with open(draft, "wb", opener=_private) as file:
            file.write(data)
        draft.replace(self.path / name)

    def add_file(self, label: str, data: bytes, priority: Priority) -> str | None:
        """Return the new file's name, or None if there is no room for it."""
        if not self.has_room(len(data), priority):
            return None
        self._files += 1
        name = f"{self._files:06}-{label}.safetensors"
        self._append(name, data)
        return name

    def add_record(self, record: Record, priority: Priority) -> bool:
        """Return whether there was room for it."""
        return self._add_line(RECORDS, record, priority)

    def add_pass(self, made: Pass, priority: Priority) -> bool:
        """Return whether there was room for it."""
        return self._add_line(PASSES, made, priority)

    def _add_line(self, name: str, value: Record | Pass, priority: Priority) -> bool:
        line = to_line(value)
        if not self.has_room(len(line), priority):
            return False
        self._append(name, line)
        return True

    def write_status(self, status: Status) -> None:
        self._replace(STATUS, to_line(status))

    def write_parts(self, parts: PartList) -> None:
        self._replace(PARTS, to_line(parts))
