"""Finds the runs under a directory, however deep they lie."""

import os
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from vllm_toy.trace.parts import PASSES
from vllm_toy.trace.schema import MANIFEST, RECORDS


class UnreadFolder(NamedTuple):
    """A folder that could not be read as a run."""

    description: str
    may_hide_a_failure: bool


@dataclass
class Search:
    runs: list[Path] = field(default_factory=list)
    unread: list[UnreadFolder] = field(default_factory=list)


def _is_named_as_a_run(folder: Path) -> bool:
    return fnmatch(folder.name, "run-*Z-rank*-*")


def _start_of(run: Path) -> str:
    """A key that sorts the names of runs by time."""
    return run.name.partition("Z-rank")[0]


def _holds_a_run(folder: Path, files: list[str]) -> bool:
    if RECORDS in files or PASSES in files:
        return True
    if MANIFEST not in files:
        return False
    # Other programs have manifests too.
    return _is_named_as_a_run(folder) or b'"format_version"' in (folder / MANIFEST).read_bytes()


def find_runs(root: Path) -> Search:
    search = Search()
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
