"""Opens a trace. Records stream from disk, and torch loads only when tensors are asked for."""

import codecs
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace import schema
from vllm_toy.trace.schema import Manifest, Record, Status
from vllm_toy.trace.unknown_ops import UnknownRecord

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_toy.oracle.op import Case

T = TypeVar("T")

_MAX_LINE_BYTES = 2**26
_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)
# Not strict, here and below, so that "inf" reads as a number.
_RECORD_DECODER = msgspec.json.Decoder(Record, strict=False)


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind, strict=False)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from None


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


@dataclass(frozen=True)
class Run:
    """What one worker wrote between its start and its stop."""

    path: Path
    manifest: Manifest
    status: Status

    @classmethod
    def open(cls, path: Path) -> "Run":
        manifest_path = path / schema.MANIFEST
        status_path = path / schema.STATUS
        schema.require_known_format(path, _read_json(manifest_path, schema.Versioned))
        status = _read_json(status_path, Status) if status_path.exists() else Status()
        return cls(path, _read_json(manifest_path, Manifest), status)

    def records(self) -> Iterator[Record]:
        """A record of an op that is not in the registry comes as an `UnknownRecord`."""
        path = self.path / schema.RECORDS
        if not path.exists():
            return
        run = str(self.path)
        layers = {layer.name for layer in self.manifest.layers}
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(_MAX_LINE_BYTES), b"")
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    record = _decode(line.removeprefix(codecs.BOM_UTF8))
                except _DAMAGE as error:
                    if _is_unfinished(line):
                        return
                    raise InputError(f"{path} is damaged at line {number}: {error}") from None
                # An unknown op need not belong to any layer.
                if record.layer not in layers and not isinstance(record, UnknownRecord):
                    raise InputError(
                        f"{path} is damaged at line {number}: the manifest has no such layer"
                    )
                record.run = run
                yield record


@dataclass(frozen=True)
class Trace:
    path: Path
    runs: tuple[Run, ...]

    def records(self, layer: str | None = None) -> Iterator[Record]:
        """Every check, run by run, or those of one layer."""
        for run in self.runs:
            yield from (record for record in run.records() if layer in (None, record.layer))

    def __iter__(self) -> Iterator[Record]:
        return self.records()

    @property
    def findings(self) -> list[Finding]:
        return [record.finding for record in self.records()]

    def tensors(self, record: Record) -> dict[str, "Tensor"]:
        """The intermediates of a check, each `[rows, heads, D]`."""
        return _case(record).stored_tensors

    def head_kv(self, record: Record, head: int) -> tuple["Tensor", "Tensor"]:
        """The K and V, each `[keys, D]`, that the query head with this global number reads."""
        from vllm_toy.oracle.attention.views import head_kv

        return head_kv(_case(record), head)

    def attention_weights(
        self, record: Record, head: int, rows: "int | Sequence[int] | Tensor | None" = None
    ) -> "Tensor":
        """Recompute `[rows, keys]` in float64, for all stored rows or for these positions."""
        from vllm_toy.oracle.attention.views import attention_weights

        return attention_weights(_case(record), head, rows)


def file_of(record: Record, name: str) -> Path:
    # A trace from elsewhere must not point outside itself.
    return Path(record.run) / Path(name).name


def _case(record: Record) -> "Case":
    from vllm_toy.trace.case_files import load_case

    name = record.tensors or record.case
    if name is None:
        raise InputError(
            "this check kept no tensors: only failures do, unless shadow_tensors "
            "(--toy-shadow-tensors) names the layer"
        )
    return load_case(file_of(record, name))


def _run_folders(root: Path) -> list[Path]:
    folders = set()
    for depth in ("", "*/", "*/*/"):
        for marker in (schema.MANIFEST, schema.RECORDS):
            folders |= {file.parent for file in root.glob(depth + marker)}
    return sorted(folders)


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace directory, one run in it, or a directory into which traces were copied."""
    root = Path(path).expanduser()
    if not root.is_dir():
        problem = "is a file, but a trace is a directory" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}")
    folders = _run_folders(root)
    try:
        opened = [Run.open(folder) for folder in folders]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not opened and any(root.iterdir()):
        raise InputError(
            f"{root} holds no trace that this user can read: no {schema.MANIFEST} was found"
        )
    # A run that was copied in twice counts once.
    distinct = {(run.path.name, run.manifest.started): run for run in opened}
    runs = sorted(distinct.values(), key=lambda run: run.manifest.started)
    return Trace(root, tuple(runs))
