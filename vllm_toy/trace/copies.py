"""Runs that were copied in more than once. A copy is set aside only if it adds nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vllm_toy.trace.parts import PARTS, PASSES
from vllm_toy.trace.plans import PLANS
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import RECORDS, Manifest, Status, to_line

_CHUNK_BYTES = 2**20
_LOGS = (RECORDS, PASSES, PLANS)


class Distinct(NamedTuple):
    runs: list[WorkerRun]
    notes: list[str]  # What was done about each copy.


def without_copies(runs: Iterable[WorkerRun]) -> Distinct:
    by_identity: dict[tuple[bytes, str], list[WorkerRun]] = defaultdict(list)
    for run in runs:
        # The time of its start tells a run from all others, under any name.
        name = "" if run.manifest.started else run.path.name
        by_identity[_identity(run.manifest), name].append(run)
    distinct = Distinct([], [])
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
    """A copy may be from before the worker had surveyed its model."""
    return to_line(replace(manifest, layers=(), device="", is_starting=False))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _counters(status: Status) -> Counter[str]:
    counters = Counter(dropped=status.dropped, unrecorded=status.unrecorded, errors=status.errors)
    counters.update(part_tokens=status.part_tokens, part_unrecorded=status.part_unrecorded)
    counters.update(references_lost=status.references_lost)
    for name in ("verdicts", "skipped", "part_verdicts", "part_skipped", "asked"):
        counters.update({f"{name} {key}": count for key, count in getattr(status, name).items()})
    return counters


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


def _starts_with(whole: Path, part: Path) -> bool:
    if not _size(part):
        return True
    if not _size(whole):
        return False
    with whole.open("rb") as longer, part.open("rb") as shorter:
        chunks = iter(lambda: shorter.read(_CHUNK_BYTES), b"")
        return all(longer.read(len(chunk)) == chunk for chunk in chunks)
