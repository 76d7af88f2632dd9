"""Opens a trace: finds the runs under a directory, and sets aside copies that add nothing.

Records stream from disk, and torch loads only when tensors are asked for.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Finding
from vllm_toy.trace.parts import PARTS, PASSES, SAMPLED_STEPS
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import MANIFEST, PLANS, RECORDS, Manifest, Record, Status, to_line

if TYPE_CHECKING:
    from torch import Tensor

    from vllm_toy.oracle.op import Case

_CHUNK_BYTES = 2**20
_LOGS = (RECORDS, PASSES, PLANS, SAMPLED_STEPS)


class UnreadFolder(NamedTuple):
    """A folder that could not be read as a run."""

    description: str
    may_hide_a_failure: bool


@dataclass(frozen=True)
class Trace:
    """The runs under a directory, in the order of their starts."""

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


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace directory, one run in it, or a directory into which traces were copied."""
    root = Path(path).expanduser()
    if not root.is_dir():
        problem = "is a file, but a trace is a directory" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}")
    try:
        search = _find_runs(root)
        distinct = _without_copies(WorkerRun.open(folder) for folder in search.runs)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not distinct.runs and any(root.iterdir()):
        raise InputError(f"{root} holds no trace that this user can read: no {MANIFEST} was found")
    runs = sorted(distinct.runs, key=lambda run: run.manifest.started)
    return Trace(root, tuple(runs), tuple(search.unread), tuple(distinct.notes))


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


@dataclass
class _Folders:
    runs: list[Path] = field(default_factory=list)
    unread: list[UnreadFolder] = field(default_factory=list)


def _find_runs(root: Path) -> _Folders:
    """Find the runs under a directory, however deep they lie."""
    search = _Folders()
    visited: set[Path] = set()
    empty: list[tuple[Path, UnreadFolder]] = []

    def on_error(error: OSError) -> None:
        folder = Path(error.filename)
        description = f"{folder} cannot be read: {error.strerror}"
        search.unread.append(
            UnreadFolder(description, may_hide_a_failure=_is_named_as_a_run(folder))
        )

    for name, subfolders, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:  # Links may form a loop.
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders.sort()
        if _holds_a_run(folder, files):
            search.runs.append(folder)
        elif _is_named_as_a_run(folder):
            # A worker that is just starting has no more than a draft of its manifest.
            has_run = any(not file.endswith(".part") for file in files)
            description = f"{folder} has neither a manifest nor records"
            empty.append((folder, UnreadFolder(description, may_hide_a_failure=has_run)))
    newest = max((_start_of(run) for run in search.runs if _is_named_as_a_run(run)), default="")
    for folder, unread in empty:
        # A start on a full disk leaves no more than this, and must not pass on older runs.
        is_newest = _start_of(folder) >= newest
        search.unread.append(
            UnreadFolder(unread.description, unread.may_hide_a_failure or is_newest)
        )
    return search


def _holds_a_run(folder: Path, files: list[str]) -> bool:
    if RECORDS in files or PASSES in files:
        return True
    if MANIFEST not in files:
        return False
    # Other programs have manifests too.
    return _is_named_as_a_run(folder) or b'"format_version"' in (folder / MANIFEST).read_bytes()


def _is_named_as_a_run(folder: Path) -> bool:
    return fnmatch(folder.name, "run-*Z-rank*-*")


def _start_of(run: Path) -> str:
    """A key that sorts the names of runs by time."""
    return run.name.partition("Z-rank")[0]


class _DistinctRuns(NamedTuple):
    runs: list[WorkerRun]
    notes: list[str]  # What was done about each copy.


def _without_copies(runs: Iterable[WorkerRun]) -> _DistinctRuns:
    by_identity: dict[tuple[bytes, str], list[WorkerRun]] = defaultdict(list)
    for run in runs:
        # The time of its start tells a run from all others, under any name.
        name = "" if run.manifest.started else run.path.name
        by_identity[_identity(run.manifest), name].append(run)
    distinct = _DistinctRuns([], [])
    for copies in by_identity.values():
        if len(copies) > 1:
            copies.sort(key=_extent, reverse=True)
        fullest, *others = copies
        distinct.runs.append(fullest)
        for copy in others:
            if _is_within(copy, fullest):
                fate = "it adds nothing, and counts once"
            else:
                fate = "they differ, so both are used, and what they share counts twice"
                distinct.runs.append(copy)
            distinct.notes.append(f"{copy.path} is a copy of {fullest.path}; {fate}.")
    return distinct


def _identity(manifest: Manifest) -> bytes:
    """What all copies of a run share. One may be from before its worker had found the layers."""
    return to_line(replace(manifest, layers=(), device="", is_starting=False))


def _extent(run: WorkerRun) -> tuple[int, int, int]:
    """A sort key: a run only grows."""
    logged = sum(_size(run.path / name) for name in _LOGS)
    files = len(run.tensor_files()) + (run.path / PARTS).exists() - run.manifest.is_starting
    return logged, _counters(run.status).total(), files


def _is_within(part: WorkerRun, whole: WorkerRun) -> bool:
    return (
        _counters(part.status) <= _counters(whole.status)
        and not part.has_lost_its_status
        and part.tensor_files() <= whole.tensor_files()
        and all(_starts_with(whole.path / name, part.path / name) for name in _LOGS)
    )


def _counters(status: Status) -> Counter[str]:
    counters = Counter(dropped=status.dropped, unrecorded=status.unrecorded, errors=status.errors)
    counters.update(part_tokens=status.part_tokens, part_unrecorded=status.part_unrecorded)
    counters.update(references_lost=status.references_lost, sampler_tokens=status.sampler_tokens)
    for name in ("verdicts", "skipped", "part_verdicts", "part_skipped", "asked"):
        counters.update({f"{name} {key}": count for key, count in getattr(status, name).items()})
    return counters


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _starts_with(whole: Path, part: Path) -> bool:
    if not _size(part):
        return True
    if not _size(whole):
        return False
    with whole.open("rb") as longer, part.open("rb") as shorter:
        chunks = iter(lambda: shorter.read(_CHUNK_BYTES), b"")
        return all(longer.read(len(chunk)) == chunk for chunk in chunks)
