"""Runs a job in a process of its own, which takes the engine's memory and workers with it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.trace.schema import to_line
from vllm_toy.verify.exchange import Progress
from vllm_toy.verify.job import EngineResult, Job, Message, from_line

_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 30
_TERMINATION_SECONDS = 10
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): \S.*|(?<=: error: ).+")
# What vLLM raises when the cause lies in another process.
_SECOND_HAND = re.compile(r"initialization failed|root cause|EngineDeadError|SystemExit", re.I)
_PYDANTIC_WRAPPING = re.compile(r"^ValidationError: .*? Value error, | \[type=.*")
_MAX_CAUSE = 400


class EngineFailed(UnsupportedError):
    """vLLM did not start, or stopped before there was a result."""


def run_job(job: Job, log: Path, progress: Progress) -> EngineResult:
    """vLLM's output goes to `log`. Two more files lie beside it while the job runs."""
    job_file = log.with_suffix(".job")
    message_file = log.with_suffix(".messages")
    job_file.write_bytes(to_line(job))
    message_file.write_bytes(b"")
    # -P: a checkout of vLLM in the working directory must not shadow the installed one.
    command = [sys.executable, "-P", "-m", "vllm_toy.verify.engine_process"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, job_file, message_file],
            stdin=subprocess.PIPE,  # It ends itself when this closes, even if we are killed.
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        last = _follow(process, message_file, progress)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SHUTDOWN_SECONDS)
    finally:
        _end(process)
        job_file.unlink()
        message_file.unlink()
    if last.result is not None:
        return last.result
    if last.refusal is not None:
        raise InputError(last.refusal)
    cause = cause_of(last.error, log.read_text(errors="replace"), process.returncode)
    raise EngineFailed(f"vLLM stopped: {cause} (the log is {log})")


def _follow(process: subprocess.Popen[bytes], message_file: Path, progress: Progress) -> Message:
    """The last message, which is empty if the process died without one."""
    unread = b""
    with message_file.open("rb") as messages:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            *lines, unread = (unread + messages.read()).split(b"\n")
            for line in lines:
                message = from_line(line, Message)
                if message.step is None:
                    return message
                progress(message.step.title, message.step.done, message.step.total)
            if process.returncode is not None:
                return Message()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.send_signal(signal.SIGINT)  # It then removes its recordings, and stops its engine.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TERMINATION_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def cause_of(error: str | None, log: str, returncode: int) -> str:
    """In a line. `error` is what the job's own process raised."""
    if error is None and returncode < 0:
        hint = ", perhaps for lack of memory" if returncode == -signal.SIGKILL else ""
        return f"its process was ended by a signal ({signal.strsignal(-returncode)}){hint}"
    candidates = [*_ERROR_LINE.findall(log), *([error] if error else [])]
    first_hand = [text for text in candidates if not _SECOND_HAND.search(text)]
    cause = (first_hand or candidates or [f"its process exited with {returncode}"])[-1]
    cause = _PYDANTIC_WRAPPING.sub("", " ".join(cause.split()))
    return cause if len(cause) <= _MAX_CAUSE else f"{cause[:_MAX_CAUSE]}..."
