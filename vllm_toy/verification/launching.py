"""Runs an engine in a process of its own, which takes the engine's memory and workers with it.

An `EngineJob` goes in and `EngineMessage`s come out, as lines of JSON over a socket. The
process first sends its plan, and starts its engine only when a blank line has answered that.
"""

import contextlib
import math
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from vllm_toy.errors import EngineLost, InputError, UnsupportedError
from vllm_toy.reference.source import Formats, Source
from vllm_toy.results.skipped import Reason
from vllm_toy.trace.engine_runs import EngineRun, from_line
from vllm_toy.trace.schema import to_line
from vllm_toy.verification.estimate import RequestSize
from vllm_toy.verification.exchange import DEFAULT_TIMEOUT, Progress, Wait
from vllm_toy.verification.stored import stored_gap
from vllm_toy.verification.switches import Flags

_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 30
_TERMINATION_SECONDS = 5  # CI runners follow SIGTERM with SIGKILL within about ten.
# The process notices a stall of an engine beside it first, and keeps the answers until then.
_GRACE_SECONDS = 10
_TIMEOUTS_FOR_A_SILENT_START = 5
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): \S.*|(?<=: error: ).+")
# What vLLM raises when the cause lies in another process.
_SECOND_HAND = re.compile(r"initialization failed|root cause|EngineDeadError|SystemExit", re.I)
_PYDANTIC_WRAPPING = re.compile(r"^ValidationError: .*? Value error, | \[type=.*")
_MAX_CAUSE = 400


@dataclass(frozen=True)
class EngineJob:
    """What an engine's process is to start and to ask."""

    model: str
    flags: Flags = ()  # vLLM's.
    prompts: tuple[dict[str, object], ...] = ()  # Besides the built-in ones.
    images: tuple[str, ...] = ()  # Data URLs, so that none is written to a disk.
    context: int | None = None  # The length of one more prompt.
    check_parts: bool = True
    quick: bool = False
    why_no_reference: str | None = None  # If the engine is only to be compared with itself.
    timeout: float = DEFAULT_TIMEOUT
    folder: str = ""  # For the ranks' files. The launcher chooses it.


@dataclass(frozen=True)
class PlannedRun:
    """What a run will be, as far as is known before its engine starts."""

    source: Source
    formats: Formats
    requests: tuple[RequestSize, ...]
    is_eager: bool


@dataclass(frozen=True)
class ProgressStep:
    title: str
    done: int = 0
    total: int = 0  # 0 if it is not known.


@dataclass(frozen=True)
class EngineMessage:
    """One line from an engine's process. At most one field is set.

    A result, a refusal or an error is the last message. Any message ends the previous one's wait.
    """

    planned: PlannedRun | None = None
    step: ProgressStep | None = None
    wait: Wait | None = None
    unanswered: EngineRun | None = None  # The engine is up. This stands if its process is lost.
    result: EngineRun | None = None
    refusal: str | None = None  # One of our own errors, which needs no log to explain it.
    error: str | None = None

    @property
    def is_last(self) -> bool:
        return (self.result, self.refusal, self.error) != (None, None, None)


class EngineFailed(UnsupportedError):
    """vLLM did not start, or stopped before there was a result."""


def run_job(
    job: EngineJob, log: Path, progress: Progress, approve: Callable[[PlannedRun], None]
) -> EngineRun:
    """Run a job, with vLLM's output in `log`, and end its process. Its prompts reach no disk.

    `approve` is called before the engine starts, and raises to prevent that.
    """
    # -P: a checkout of vLLM in the working directory must not shadow the installed one.
    command = [sys.executable, "-P", "-m", "vllm_toy.verification.engine_process"]
    ours, theirs = socket.socketpair()  # It ends itself when this closes, even if we are killed.
    with theirs, log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with ours:
        reader = _MessageReader(process, ours, log, job.timeout)
        try:
            with contextlib.suppress(ConnectionError):
                ours.sendall(to_line(job))
            last = reader.read_to_end(progress, approve)
            if not (reader.stall or (last.result and _is_lost(last.result))):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SHUTDOWN_SECONDS)
        finally:
            _end(process)
    if last.refusal is not None:
        raise InputError(last.refusal)
    result = last.result
    if result is not None and not _is_lost(result):
        return result
    if result is None:
        cause = reader.stall or cause_of(
            last.error, log.read_text(errors="replace"), process.returncode
        )
        if reader.unanswered is None or reader.wait is None:
            raise EngineFailed(f"vLLM stopped: {cause} (the log is {log})")
        result = replace(reader.unanswered, gaps=(stored_gap(reader.wait.ended_by(cause)),))
    return replace(result, notes=(*result.notes, f"The lost engine's log is {log}"))


def _is_lost(run: EngineRun) -> bool:
    return any(gap.reason == Reason.ENGINE_LOST for gap in run.gaps)


class _MessageReader:
    """Reads a process's messages. It also notices the loss of an engine inside that process."""

    def __init__(
        self, process: subprocess.Popen[bytes], channel: socket.socket, log: Path, timeout: float
    ) -> None:
        self._process = process
        self._channel = channel
        self._log = log
        self._silent_start = _TIMEOUTS_FOR_A_SILENT_START * timeout
        self.unanswered: EngineRun | None = None  # None until the engine is up.
        self.wait: Wait | None = None
        self.stall: str | None = None

    def read_to_end(
        self, progress: Progress, approve: Callable[[PlannedRun], None]
    ) -> EngineMessage:
        """The last message, which is empty if the process died or stalled without one."""
        unread = bytearray()
        heard_at = time.monotonic()
        activity = None
        while True:
            has_ended = self._process.poll() is not None
            data = self._receive()
            unread += data
            *lines, unread = unread.split(b"\n") if b"\n" in data else [unread]
            for line in lines:
                message = from_line(bytes(line), EngineMessage)
                if message.is_last:
                    return message
                self.wait = message.wait
                self.unanswered = message.unanswered or self.unanswered
                if message.planned is not None:
                    approve(message.planned)
                    with contextlib.suppress(ConnectionError):
                        self._channel.sendall(b"\n")
                if message.step is not None:
                    progress(message.step.title, message.step.done, message.step.total)
            if has_ended and not data:
                return EngineMessage()
            previous, activity = activity, None if self.unanswered else self._activity()
            if data or activity != previous:
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self._patience():
                self.stall = str(EngineLost.after(self._patience()))
                return EngineMessage()

    def _receive(self) -> bytes:
        if not select.select([self._channel], [], [], _POLL_SECONDS)[0]:
            return b""
        with contextlib.suppress(ConnectionError):
            if data := self._channel.recv(2**20):
                return data
        time.sleep(_POLL_SECONDS)  # The socket has closed, so the process is about to end.
        return b""

    def _patience(self) -> float:
        if self.unanswered is None:
            return self._silent_start
        return math.inf if self.wait is None else self.wait.seconds + _GRACE_SECONDS

    def _activity(self) -> tuple[int, int]:
        """A value that changes while a start logs, downloads, reads weights or compiles."""
        disk_bytes = 0
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(self._process.pid)
            for process in (leader, *leader.children(recursive=True)):
                counters = process.io_counters()
                disk_bytes += counters.read_bytes + counters.write_bytes
        return self._log.stat().st_size, disk_bytes


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.send_signal(signal.SIGINT)  # It then stops its engine.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TERMINATION_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def cause_of(error: str | None, log: str, returncode: int) -> str:
    """Say in a line why a process failed. `error` is what the job's own process raised."""
    if error is None and returncode < 0:
        hint = ", perhaps for lack of memory" if returncode == -signal.SIGKILL else ""
        return f"its process was ended by a signal ({signal.strsignal(-returncode)}){hint}"
    candidates = [*_ERROR_LINE.findall(log), *([error] if error else [])]
    first_hand = [text for text in candidates if not _SECOND_HAND.search(text)]
    cause = (first_hand or candidates or [f"its process exited with {returncode}"])[-1]
    cause = _PYDANTIC_WRAPPING.sub("", " ".join(cause.split()))
    return cause if len(cause) <= _MAX_CAUSE else f"{cause[:_MAX_CAUSE]}..."
