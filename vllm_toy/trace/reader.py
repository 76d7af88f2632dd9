"""Opens a trace. Records stream from disk, and torch loads only when tensors are asked for."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding
from vllm_toy.trace.copies import without_copies
from vllm_toy.trace.folders import UnreadFolder, find_runs
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import MANIFEST, Record

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_toy.oracle.op import Case


@dataclass(frozen=True)
class Trace:
    path: Path
    runs: tuple[WorkerRun, ...]
    unread: tuple[UnreadFolder, ...] = ()
    copies: tuple[str, ...] = ()  # What was done about each run that is there twice.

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
        from vllm_toy.oracle.attention.op import head_kv

        return head_kv(_case(record), head)

    def attention_weights(
        self, record: Record, head: int, rows: "int | Sequence[int] | Tensor | None" = None
    ) -> "Tensor":
        """Recompute `[rows, keys]` in float64, for all stored rows or for these positions."""
        from vllm_toy.oracle.attention.op import attention_weights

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


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace directory, one run in it, or a directory into which traces were copied."""
    root = Path(path).expanduser()
    if not root.is_dir():
        problem = "is a file, but a trace is a directory" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}")
    try:
        search = find_runs(root)
        distinct = without_copies(WorkerRun.open(folder) for folder in search.runs)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not distinct.runs and any(root.iterdir()):
        raise InputError(f"{root} holds no trace that this user can read: no {MANIFEST} was found")
    runs = sorted(distinct.runs, key=lambda run: run.manifest.started)
    return Trace(root, tuple(runs), tuple(search.unread), tuple(distinct.notes))
