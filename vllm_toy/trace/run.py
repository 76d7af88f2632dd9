"""Reads one worker's run, tells whether that worker still lives, and groups runs into launches."""

import codecs
import contextlib
import fcntl
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.oracle.registry import OPS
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
    UnknownRecord,
    Versioned,
    require_known_format,
)

T = TypeVar("T")
_MAX_LINE_BYTES = 2**26
_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)
# Not strict, here and below, so that "inf" reads as a number.
_RECORD_DECODER = msgspec.json.Decoder(Record, strict=False)
_PASS_DECODER = msgspec.json.Decoder(Pass, strict=False)
_SAMPLED_STEP_DECODER = msgspec.json.Decoder(SampledStep, strict=False)
_PLAN_DECODER = msgspec.json.Decoder(Plan)
_FRESH_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.1
# For a worker on another machine, whose lock may not show here, and whose clock may differ.
_REMOTE_SECONDS = 60.0


@dataclass(frozen=True)
class WorkerRun:
    """What one worker wrote between its start and its stop. Records stream from disk."""

    path: Path
    manifest: Manifest
    status: Status

    @classmethod
    def open(cls, path: Path) -> "WorkerRun":
        manifest_path = path / MANIFEST
        require_known_format(path, _read_json(manifest_path, Versioned))
        return cls(path, _read_json(manifest_path, Manifest), _read_status(path))

    @property
    def has_lost_its_status(self) -> bool:
        """Whether the status is gone, so that the counters are too low and may lack a failure."""
        return self.manifest.keeps_status and not (self.path / STATUS).exists()

    def file(self, name: str) -> Path:
        # A trace from elsewhere must not point outside itself.
        return self.path / Path(name).name

    def tensor_files(self) -> set[str]:
        return {path.name for path in self.path.glob("*.safetensors")}

    def records(self, on_unfinished_line: Callable[[], None] = lambda: None) -> Iterator[Record]:
        """Read the checks. One of an op that is not in the registry is an `UnknownRecord`."""
        if self.manifest.is_starting:  # Any record is newer than the manifest that we read.
            return iter(())
        run = str(self.path)
        layers = {layer.name for layer in self.manifest.layers}

        def decode(line: bytes) -> Record:
            record = _decode(line)
            # An unknown op need not belong to any layer.
            if record.layer not in layers and not isinstance(record, UnknownRecord):
                raise ValueError("the manifest has no such layer")
            record.run = run
            return record

        return _read_lines(self.path / RECORDS, decode, on_unfinished_line)

    def part_list(self) -> PartList | None:
        """Read the list of parts anew. A live worker writes it once its reference is built."""
        path = self.path / PARTS
        return _read_json(path, PartList) if path.exists() else None

    def passes(self, on_unfinished_line: Callable[[], None] = lambda: None) -> Iterator[Pass]:
        """The checks of the whole model."""
        return _read_lines(self.path / PASSES, _PASS_DECODER.decode, on_unfinished_line)

    def sampled_steps(self, on_unfinished_line: Callable[[], None]) -> Iterator[SampledStep]:
        """The checks of the sampler."""
        path = self.path / SAMPLED_STEPS
        return _read_lines(path, _SAMPLED_STEP_DECODER.decode, on_unfinished_line)

    def plans(self) -> Iterator[Plan]:
        return _read_lines(self.path / PLANS, _PLAN_DECODER.decode, lambda: None)


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind, strict=False)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_status(run: Path) -> Status:
    for name in (STATUS, STALE_STATUS):
        with contextlib.suppress(FileNotFoundError):
            return _read_json(run / name, Status)
    return Status()


def _read_lines(
    path: Path, decode: Callable[[bytes], T], on_unfinished_line: Callable[[], None]
) -> Iterator[T]:
    if not path.exists():
        return
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(_MAX_LINE_BYTES), b"")
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                value = decode(line.removeprefix(codecs.BOM_UTF8))
            except _DAMAGE as error:
                if _is_unfinished(line):
                    on_unfinished_line()
                    return
                raise InputError(f"{path} is damaged at line {number}: {error}") from None
            yield value


def _is_unfinished(line: bytes) -> bool:
    """Whether a line was cut short, as by a worker that is still writing or was killed."""
    return line.startswith(b"{") and not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES


def _decode(line: bytes) -> Record:
    """Parse a record, also of an unknown op. Any other line raises one of `_DAMAGE`."""
    try:
        record = _RECORD_DECODER.decode(line)
    except _DAMAGE:
        outline = _outline(line)
        if outline is None or outline.stage in OPS:
            raise
        return UnknownRecord.salvaged(outline.stage, outline.layer, outline.finding)
    return record if record.stage in OPS else UnknownRecord.of(record)


@dataclass(frozen=True)
class _Outline:
    """All that a record of any op must have: the op's name."""

    stage: str
    layer: object = None
    finding: object = None


def _outline(line: bytes) -> _Outline | None:
    try:
        return msgspec.json.decode(line, type=_Outline)
    except _DAMAGE:
        return None


def is_running(run: Path, manifest: Manifest) -> bool | None:
    """Whether a run's worker lives, or None if the run cannot tell, as an earlier release's.

    A worker locks a file for as long as it lives, and touches its status twice a second.
    """
    is_locked = _is_locked(run)
    if is_locked is False and manifest.machine not in ("", this_machine()):
        return time.time() - _touched_at(run) < _REMOTE_SECONDS
    return is_locked


def has_fallen_silent(run: Path) -> bool:
    """Whether a run's worker lives and leaves no sign, as on a disk that has become read-only."""
    before = _touched_at(run)
    if not before or abs(time.time() - before) < _FRESH_SECONDS:
        return False
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_locked(run) and _touched_at(run) == before:
        if time.monotonic() > deadline:
            return True
        time.sleep(_POLL_SECONDS)
    return False


def this_machine() -> str:
    """Identify the kernel. Containers have host names of their own, but share its locks."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _is_locked(run: Path) -> bool | None:
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _touched_at(run: Path) -> float:
    with contextlib.suppress(OSError):
        return (run / STATUS).stat().st_mtime
    return 0.0


@dataclass
class Launch:
    """The ranks that one start of an engine wrote."""

    runs: list[WorkerRun]  # One for each rank.

    @property
    def name(self) -> str:
        return str(self.runs[0].path)

    @property
    def ranks(self) -> set[int]:
        return {run.manifest.rank for run in self.runs}

    @property
    def world_size(self) -> int:
        """The least number of ranks it had. Not every manifest counts the stages of a pipeline."""
        settings = self.runs[0].manifest.settings
        stated = [settings.get(name) for name in ("world_size", "tensor_parallel_size")]
        sizes = [size for size in stated if isinstance(size, int)]
        return max([*sizes, max(self.ranks) + 1])


def launches(runs: Iterable[WorkerRun]) -> list[Launch]:
    """Group runs, given by time of start. Each joins the last launch that lacks its rank."""
    by_engine: dict[str, list[Launch]] = defaultdict(list)
    for run in runs:
        alike = by_engine[_engine(run.manifest)]
        lacking = (each for each in reversed(alike) if run.manifest.rank not in each.ranks)
        launch = next(lacking, None)
        if launch is None:
            alike.append(Launch([run]))
        else:
            launch.runs.append(run)
    return [launch for alike in by_engine.values() for launch in alike]


def newest_start(runs: Sequence[WorkerRun]) -> list[WorkerRun]:
    """The runs of the last launch, with those of its data-parallel replicas."""
    return start_of(runs[-1], runs) if runs else []


def start_of(one: WorkerRun, runs: Sequence[WorkerRun]) -> list[WorkerRun]:
    """The runs that started together with `one`."""
    if one.manifest.start_id:
        return [run for run in runs if run.manifest.start_id == one.manifest.start_id]
    return next(each.runs for each in launches(runs) if any(run is one for run in each.runs))


def _engine(manifest: Manifest) -> str:
    return repr((manifest.model, manifest.dtype, manifest.settings, manifest.start_id))
