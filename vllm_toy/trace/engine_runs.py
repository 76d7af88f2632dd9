"""What `verify` asked of each engine and what came back, as plain data, and its stored form.

A stored recording is a private folder. Each `engine-N/` in it holds one `EngineRun` in `run.json`,
beside the files of `recording.py`. `recording.json` has the hashes of the runs and of those files'
seals, and is written last.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.reference.source import Formats, Source
from vllm_toy.trace.schema import Versioned, installed_versions, require_known_format, to_line

T = TypeVar("T")
RECORDING_FORMAT = 3  # Traces and cases have taken 1 and 2.
HEADER = "recording.json"
_RUN = "run.json"
_ENGINE = "engine-"


@dataclass(frozen=True)
class StoredMedia:
    """A picture, a video or sound, as it was sent."""

    url: str  # A data URL.
    is_decoded: bool = False  # The engine got a PIL image, and not this file.


@dataclass(frozen=True)
class StoredAnswer:
    """One request, and the engine's answer."""

    name: str
    sent: tuple[int, ...] | str  # Token ids, or a text with the places of its images.
    max_tokens: int
    prompt: tuple[int, ...]  # As the engine ran it, with each image's tokens.
    generated: tuple[int, ...]
    logprobs: dict[int, dict[int, float]]  # By position, and by the id of the next token.
    request_id: str = ""  # The ids in the ranks' files start with it.
    salt: str = ""  # Requests with the same one may share a prefix.
    num_cached: int = 0
    images: tuple[str, ...] = ()  # In earlier recordings: PNG files in base64, as displayed.
    media: tuple[StoredMedia, ...] = ()
    processor_options: dict[str, Any] = field(default_factory=dict)  # The request's own.
    media_options: dict[str, Any] = field(default_factory=dict)
    traits: tuple[str, ...] = ()  # Codes, such as "cached_prefix".
    scores_prompt: bool = True
    joins_late: bool = False
    batch_size: int = 1
    depth: str = "parts"
    twin_of: str | None = None  # The name of the request whose tokens it ran again.
    sampling: dict[str, Any] = field(default_factory=dict)  # Without any, it was greedy.
    body: dict[str, Any] | None = None  # An OpenAI request, which was sent in place of `sent`.
    streams: bool = False
    expected: tuple[tuple[int, ...], ...] = ()  # What transformers made of `body`. Any is right.
    served: tuple[int, ...] = ()  # An earlier answer, from the user's file.
    pieces: tuple[str, ...] | None = None  # The answer's text, as it came.
    token_texts: dict[int, dict[int, str]] = field(default_factory=dict)  # Of `logprobs`.
    finish_reason: str | None = None
    ranks: tuple[int, ...] = ()  # Of the generated tokens among their logprobs.
    siblings: tuple[tuple[int, ...], ...] = ()  # The other answers' tokens, with `n` above 1.


@dataclass(frozen=True)
class StoredGap:
    """Something that a run left out or lost."""

    reason: str  # A code, as `--json` shows it.
    what: str
    why: str
    bars_a_pass: bool  # For a reader that does not know the code.
    count: int | None = None


@dataclass(frozen=True)
class StoredCheckpoint:
    """What an engine loaded, and the number formats in which it ran that."""

    source: Source
    formats: Formats
    fingerprint: dict[str, str]  # A hash of its "configuration", and one of its "weights".


@dataclass(frozen=True)
class EngineRun:
    """All that judging one engine needs, besides the checkpoint and the ranks' files."""

    model: str
    device: str = ""
    dtype: str = ""
    flags: tuple[str, ...] = ()  # vLLM's, without secrets.
    switches: tuple[str, ...] = ()  # Codes of the settings that were on, such as "graphs".
    checkpoint: StoredCheckpoint | None = None  # None if the engine was not asked.
    answers: tuple[StoredAnswer, ...] = ()
    gaps: tuple[StoredGap, ...] = ()
    notes: tuple[str, ...] = ()
    why_not_started: str | None = None
    why_no_reference: str | None = None
    why_parts_hidden: str | None = None  # Why the run did not set out to record them.
    why_parts_incomplete: str | None = None


class RecordedRun(NamedTuple):
    run: EngineRun
    folder: Path  # Of the ranks' files.


class StoredRecording(NamedTuple):
    runs: list[RecordedRun]  # The engine as configured, and then perhaps an eager one.
    versions: dict[str, str]  # Of the machine that recorded.


@dataclass(frozen=True)
class _Header:
    format_version: int
    versions: dict[str, str]
    num_runs: int = 0  # 0 until the recording is finished.
    files: dict[str, str] = field(default_factory=dict)  # Each one's SHA-256, by its path here.


def from_line(line: bytes, kind: type[T]) -> T:
    """The inverse of `trace.schema.to_line`, which writes infinity as a string."""
    return msgspec.convert(json.loads(line), kind, strict=False)


def new_run_folder(folder: Path, number: int) -> Path:
    """Make the folder for the ranks' files of this engine. Engines count from 1."""
    path = folder / f"{_ENGINE}{number}"
    path.mkdir(0o700)
    path.chmod(0o700)
    return path


@contextlib.contextmanager
def new_recording(folder: Path) -> Iterator[None]:
    """Claim a new or empty folder. The block calls `finish_recording`, or leaves nothing there."""
    is_new = not folder.exists()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_new and any(folder.iterdir()):
            raise InputError(f"cannot record into {folder}: it is not empty")
        folder.chmod(0o700)
        _write_new(folder / HEADER, _Header(RECORDING_FORMAT, installed_versions()))
    except OSError as error:
        why = error.strerror
        if isinstance(error, FileExistsError):
            why = "it is not empty" if folder.is_dir() else "it is a file"
        raise InputError(f"cannot record into {folder}: {why}") from None
    try:
        yield
    except BaseException:
        for path in folder.glob(f"{_ENGINE}*"):
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            for path in folder.glob(f"{HEADER}*"):
                path.unlink()
            if is_new:
                folder.rmdir()
        raise


def finish_recording(folder: Path, runs: Sequence[RecordedRun]) -> None:
    """Write each run beside its ranks' files, and then the header that vouches for them."""
    for number, (run, _) in enumerate(runs, 1):
        _write_new(folder / f"{_ENGINE}{number}" / _RUN, run)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    files = {name: _hash(folder / name) for name in _files_in(folder)}
    draft = folder / f"{HEADER}.draft"
    _write_new(draft, _Header(RECORDING_FORMAT, installed_versions(), len(runs), files))
    draft.replace(folder / HEADER)


def open_recording(folder: Path) -> StoredRecording:
    """Read a stored recording. Every byte is checked, since a damaged one would blame a device."""
    from vllm_toy.trace.recording import Recording  # It loads torch.

    if not folder.is_dir():
        raise InputError(
            f"{folder} is no folder" if folder.exists() else f"{folder} does not exist"
        )
    if not (folder / HEADER).is_file():
        raise InputError(f"{folder} has no {HEADER}, so verify --record did not write it")
    require_known_format(folder, _read(folder, HEADER, Versioned), RECORDING_FORMAT)
    header = _read(folder, HEADER, _Header)
    if not header.num_runs:
        raise InputError(f"the recording in {folder} was interrupted, or is still being written")
    flaw = next(_flaws(folder, header), None)
    if flaw is not None:
        raise InputError(f"the recording in {folder} is damaged: {flaw}")
    names = [f"{_ENGINE}{number}" for number in range(1, header.num_runs + 1)]
    runs = [RecordedRun(_read(folder, f"{x}/{_RUN}", EngineRun), folder / x) for x in names]
    for recorded in runs:
        Recording.all_in(recorded.folder)  # It refuses files that do not match their seal.
    return StoredRecording(runs, header.versions)


def _flaws(folder: Path, header: _Header) -> Iterator[str]:
    present = _files_in(folder)
    if header.num_runs != sum(name.endswith(f"/{_RUN}") for name in header.files):
        yield f"{HEADER} miscounts the engines"
    yield from (f"{name} is missing" for name in sorted(header.files.keys() - present))
    for name in present:
        if name not in header.files:
            yield f"{name} is no part of it"
        elif _hash(folder / name) != header.files[name]:
            yield f"{name} is cut short or changed"


def _files_in(folder: Path) -> list[str]:
    """List the runs and the seals, without the hidden ones that file managers leave."""
    paths = (path for path in folder.glob(f"{_ENGINE}*/[!.]*.json") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_new(path: Path, value: object) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(to_line(value))


def _read(folder: Path, name: str, kind: type[T]) -> T:
    try:
        return from_line((folder / name).read_bytes(), kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"the recording in {folder} is damaged: in {name}, {error}") from None
