"""One worker's run directory: append-only files under a cap that all runs of a trace share."""

import contextlib
import enum
import fcntl
import os
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from vllm_toy.errors import InputError
from vllm_toy.trace.parts import PARTS, PASSES, SAMPLED_STEPS, PartList, Pass, SampledStep
from vllm_toy.trace.schema import (
    LOCK,
    MANIFEST,
    PLANS,
    RECORDS,
    STALE_STATUS,
    STATUS,
    Manifest,
    Plan,
    Record,
    Status,
    to_line,
)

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
    """Writes one run, from one thread. A deleted run is made again, if its parent is there."""

    def __init__(self, root: str | os.PathLike[str], manifest: Manifest, max_bytes: int) -> None:
        prepare_directory(root)
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(manifest.started))
        prefix = f"run-{started}-rank{manifest.rank}-"
        # mkdtemp never reuses a name, and makes the directory private.
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
        self._max_bytes = max_bytes
        self._files = 0
        self._lock: BinaryIO | None = None
        self._latest: dict[str, bytes] = {}  # By name, what each file that is replaced should hold.
        self.times_restored = 0
        self.write_manifest(manifest)
        self._measure()

    def hold_lock(self) -> None:
        """Show readers that this worker runs, until `release_lock` or the end of the process."""
        self.release_lock()
        path = self.path / LOCK
        lock = open(path, "ab", opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock = lock
        except OSError:  # Not every file system has locks. Without the file, readers know that.
            lock.close()
            path.unlink()

    def release_lock(self) -> None:
        if self._lock is not None:
            with self._lock, contextlib.suppress(OSError):  # A forked child may share the file.
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock = None

    def restore(self) -> None:
        """Make the run's directory again if it was deleted, with all but its findings."""
        if (self.path / MANIFEST).exists():
            return
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self._lock is not None:
            self.hold_lock()
        for name in reversed(self._latest):  # The manifest comes last, and marks the end.
            self._write_whole(name)
        self.times_restored += 1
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
        self.restore()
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
        self._latest[name] = data
        self.restore()
        self._write_whole(name)

    def _write_whole(self, name: str) -> None:
        draft = self.path / f"{name}.part"
        with open(draft, "wb", opener=_private) as file:
            file.write(self._latest[name])
        draft.replace(self.path / name)

    def add_file(self, label: str, data: bytes, priority: Priority) -> str | None:
        """Write a file of tensors. Return its name, or None if there is no room for it."""
        if not self.has_room(len(data), priority):
            return None
        self._files += 1
        name = f"{self._files:06}-{label}.safetensors"
        self._append(name, data)
        return name

    def add_record(self, record: Record, priority: Priority) -> bool:
        """Append a record. Return whether there was room for it."""
        return self._add_line(RECORDS, record, priority)

    def add_pass(self, made: Pass, priority: Priority) -> bool:
        """Append a pass. Return whether there was room for it."""
        return self._add_line(PASSES, made, priority)

    def add_sampled_step(self, step: SampledStep, priority: Priority) -> bool:
        """Append a check of the sampler. Return whether there was room for it."""
        return self._add_line(SAMPLED_STEPS, step, priority)

    def add_plan(self, plan: Plan, priority: Priority) -> bool:
        """Append a plan. Return whether there was room for it."""
        return self._add_line(PLANS, plan, priority)

    def _add_line(self, name: str, value: object, priority: Priority) -> bool:
        line = to_line(value)
        if not self.has_room(len(line), priority):
            return False
        self._append(name, line)
        return True

    def write_manifest(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._latest[MANIFEST] = to_line(manifest)
        self._write_whole(MANIFEST)

    def write_status(self, status: Status) -> None:
        try:
            self._replace(STATUS, to_line(status))
        except OSError:
            self._retire_status()
            raise
        (self.path / STALE_STATUS).unlink(missing_ok=True)

    def _retire_status(self) -> None:
        """Set old counters aside, so that they do not pass for the latest. This needs no room."""
        path = self.path / STATUS
        with contextlib.suppress(OSError):
            path.replace(self.path / STALE_STATUS)
        with contextlib.suppress(OSError):
            path.unlink()

    def touch_status(self) -> None:
        """Show that the status is still the latest. Raises `OSError` if it is not there."""
        self.restore()
        os.utime(self.path / STATUS)

    def write_parts(self, parts: PartList) -> None:
        self._replace(PARTS, to_line(parts))
