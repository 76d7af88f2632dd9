"""Opens a trace. Records stream from disk, and torch loads only when tensors are asked for."""

import codecs
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding
from vllm_toy.trace import schema
from vllm_toy.trace.schema import Manifest, Record, Status

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_toy.trace.cases import Case

T = TypeVar("T")

_MAX_LINE_BYTES = 2**26
_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        # Not strict, so that "inf" reads as a number.
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind, strict=False)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from None


@dataclass(frozen=True)
class Run:
    """What one worker wrote between its start and its stop."""

    path: Path
    manifest: Manifest
    status: Status

    @classmethod
    def open(cls, path: Path) -> "Run":
        schema.require_known_format(path, _read_json(path / schema.MANIFEST, schema.Versioned))
        has_status = (path / schema.STATUS).exists()
        status = _read_json(path / schema.STATUS, Status) if has_status else Status()
        return cls(path, _read_json(path / schema.MANIFEST, Manifest), status)

    def records(self) -> Iterator[Record]:
        if not (path := self.path / schema.RECORDS).exists():
            return
        decode, run = msgspec.json.Decoder(Record, strict=False).decode, str(self.path)
        layers = {layer.name for layer in self.manifest.layers}
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if line.isspace():
                    continue
                try:
                    record = decode(line.removeprefix(codecs.BOM_UTF8))
                except _DAMAGE as error:
                    # A worker that is still writing, or was killed, leaves an unfinished line.
                    if (
                        line.startswith(b"{")
                        and not line.endswith(b"\n")
                        and len(line) < _MAX_LINE_BYTES
                    ):
                        return
                    raise InputError(f"{path} is damaged at line {number}: {error}") from None
                if record.layer not in layers:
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
        return _case(record).tensors

    def head_kv(self, record: Record, head: int) -> tuple["Tensor", "Tensor"]:
        """The K and V, each `[keys, D]`, that the query head with this global number reads."""
        from vllm_toy.trace.views import head_kv

        return head_kv(_case(record), head)

    def attention_weights(self, record: Record, head: int, rows: Any = None) -> "Tensor":
        """Recompute `[rows, keys]` in float64, for all stored rows or for these positions."""
        from vllm_toy.trace.views import attention_weights

        return attention_weights(_case(record), head, rows)


def file_of(record: Record, name: str) -> Path:
    # A trace from elsewhere must not point outside itself.
    return Path(record.run) / Path(name).name


def _case(record: Record) -> "Case":
    from vllm_toy.trace.files import load_case

    if (name := record.tensors or record.case) is None:
        raise InputError(
            "this check kept no tensors: only failures do, unless shadow_tensors "
            "(--toy-shadow-tensors) names the layer"
        )
    return load_case(file_of(record, name))


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace directory, one run in it, or a directory into which traces were copied."""
    root = Path(path).expanduser()
    if not root.is_dir():
        problem = "is a file, but a trace is a directory" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}")
    markers = (schema.MANIFEST, schema.RECORDS)
    found = {
        file.parent
        for depth in ("", "*/", "*/*/")
        for name in markers
        for file in root.glob(depth + name)
    }
    try:
        # A run that was copied in twice counts once.
        runs = {
            (folder.name, (run := Run.open(folder)).manifest.started): run
            for folder in sorted(found)
        }
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not runs and any(root.iterdir()):
        raise InputError(
            f"{root} holds no trace that this user can read: no {schema.MANIFEST} was found"
        )
    return Trace(root, tuple(sorted(runs.values(), key=lambda run: run.manifest.started)))
