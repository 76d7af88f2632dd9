"""Reads one run's directory. Records stream from disk."""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace import schema
from vllm_toy.trace.parts import PARTS, PASSES, PartList, Pass
from vllm_toy.trace.plans import PLANS, Plan
from vllm_toy.trace.schema import Manifest, Record, Status
from vllm_toy.trace.unknown_ops import UnknownRecord

T = TypeVar("T")

_MAX_LINE_BYTES = 2**26
_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)
# Not strict, here and below, so that "inf" reads as a number.
_RECORD_DECODER = msgspec.json.Decoder(Record, strict=False)
_PASS_DECODER = msgspec.json.Decoder(Pass, strict=False)
_PLAN_DECODER = msgspec.json.Decoder(Plan)


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind, strict=False)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _read_status(run: Path) -> Status:
    for name in (schema.STATUS, schema.STALE_STATUS):
        with contextlib.suppress(FileNotFoundError):
            return _read_json(run / name, Status)
    return Status()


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


def _decode(line: bytes) -> Record:
    """Raises one of `_DAMAGE`, unless the line is a record or names an op that we do not know."""
    try:
        record = _RECORD_DECODER.decode(line)
    except _DAMAGE:
        outline = _outline(line)
        if outline is None or outline.stage in OPS:
            raise
        return UnknownRecord.salvaged(outline.stage, outline.layer, outline.finding)
    return record if record.stage in OPS else UnknownRecord.of(record)


def _is_unfinished(line: bytes) -> bool:
    """A worker that is still writing, or was killed, leaves such a line."""
    return line.startswith(b"{") and not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES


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


@dataclass(frozen=True)
class WorkerRun:
    """What one worker wrote between its start and its stop."""

    path: Path
    manifest: Manifest
    status: Status

    @classmethod
    def open(cls, path: Path) -> "WorkerRun":
        manifest_path = path / schema.MANIFEST
        schema.require_known_format(path, _read_json(manifest_path, schema.Versioned))
        return cls(path, _read_json(manifest_path, Manifest), _read_status(path))

    @property
    def has_lost_its_status(self) -> bool:
        """Then its counters are missing or too low, and may lack a failure."""
        return self.manifest.keeps_status and not (self.path / schema.STATUS).exists()

    def file(self, name: str) -> Path:
        # A trace from elsewhere must not point outside itself.
        return self.path / Path(name).name

    def tensor_files(self) -> set[str]:
        return {path.name for path in self.path.glob("*.safetensors")}

    def records(self, on_unfinished_line: Callable[[], None] = lambda: None) -> Iterator[Record]:
        """A record of an op that is not in the registry comes as an `UnknownRecord`."""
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

        return _read_lines(self.path / schema.RECORDS, decode, on_unfinished_line)

    def part_list(self) -> PartList | None:
        """As it is now: a live worker lists its parts once its reference is built."""
        path = self.path / PARTS
        return _read_json(path, PartList) if path.exists() else None

    def passes(self, on_unfinished_line: Callable[[], None] = lambda: None) -> Iterator[Pass]:
        """The checks of the whole model."""
        return _read_lines(self.path / PASSES, _PASS_DECODER.decode, on_unfinished_line)

    def plans(self) -> Iterator[Plan]:
        return _read_lines(self.path / PLANS, _PLAN_DECODER.decode, lambda: None)
