"""Starts the reference's process, talks to it, and keeps it within its memory cap.

A worker imports this module before most of vLLM, so it imports neither that nor transformers.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
from torch import Tensor

from vllm_toy.reference.source import NoReference, OwnError
from vllm_toy.shadow.model.messages import JudgeReply, ReferenceSetup, receive, send

# Imports make no garbage, and collecting meanwhile would take a sixth of their time.
_PROGRAM = "import gc; gc.disable(); from vllm_toy.shadow.model.process import main; main()"
_NICENESS = 10  # With less of a core than that gives, it would starve beside a busy CPU engine.
_WATCHDOG_SECONDS = 0.1
_STALL_SECONDS = 120.0
_EXIT_SECONDS = 5.0  # A process that waits for a hung disk cannot even be killed.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # Habana's bridge would load with torch.
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class ProcessDied(Exception):
    """The reference's process ended or stopped answering. Another may do better."""


class ReferenceProcess:
    """The process that judges tokens, kept within its memory cap.

    vLLM's workers are daemons, which `multiprocessing` allows no children, so this is a plain
    subprocess.
    """

    def __init__(self, max_memory: int) -> None:
        self._max_memory = max_memory
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = psutil.Popen(
                # -P: a folder of the user's must not stand in for a package.
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the server, whose shutdown still needs this one.
            )
        self._process.nice(min(19, self._process.nice() + _NICENESS))
        # If memory runs out, the kernel takes this process and not the server.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")
        self._seconds = 0.0
        self.watchdog_seconds = 0.0  # CPU time of the threads that have watched it.
        self._is_too_large = False

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_running(self) -> bool:
        return self._process.poll() is None

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            self._seconds = sum(self._process.cpu_times()[:2])
        return self._seconds

    def preload(self, setup: ReferenceSetup) -> None:
        """Have the weights read while the engine loads. Any failure shows again in `ask`."""
        with contextlib.suppress(OSError):
            send(self._connection, setup, {})

    def ask(
        self, message: object, tensors: Mapping[str, Tensor]
    ) -> tuple[JudgeReply, dict[str, Tensor]]:
        """Send a message and wait for the reply.

        Raises `ProcessDied` if a new process may do better, and `NoReference` or `OwnError` if none
        would.
        """
        is_answered = threading.Event()
        watchdog = threading.Thread(
            target=self._watchdog, args=[is_answered], name="vllm_toy watchdog", daemon=True
        )
        watchdog.start()
        try:
            send(self._connection, message, tensors)
            reply, outputs = receive(self._connection, JudgeReply)
            self._note_memory()
        except (OSError, EOFError, psutil.Error) as error:
            if not self._is_too_large:
                raise ProcessDied from error
        finally:
            is_answered.set()
            watchdog.join()
        if self._is_too_large:
            raise NoReference("its reference needs more than --toy-shadow-max-memory allows")
        if reply.refusal is not None:
            raise (OwnError if reply.is_own_error else NoReference)(reply.refusal)
        return reply, outputs

    def _note_memory(self) -> None:
        memory = self._process.memory_info()
        # The checkpoint's files are mapped, and the kernel can drop those pages.
        self._is_too_large |= memory.rss - memory.shared > self._max_memory

    def _watchdog(self, is_answered: threading.Event) -> None:
        """Kill a process that stalls or outgrows its cap. That ends a blocked send or receive."""
        seconds = self.cpu_seconds()
        idle = 0.0  # Counted in polls, since the clock also runs while this process is stopped.
        with contextlib.suppress(psutil.Error):
            while not is_answered.wait(_WATCHDOG_SECONDS):
                self._note_memory()
                before, seconds = seconds, self.cpu_seconds()
                idle = 0.0 if seconds > before else idle + _WATCHDOG_SECONDS
                if self._is_too_large or idle > _STALL_SECONDS:
                    self._process.kill()
                    break
        self.watchdog_seconds += time.thread_time()

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()
            self._process.wait(_EXIT_SECONDS)


_started_early: list[ReferenceProcess] = []


def start_early(max_memory: int) -> None:
    """Start a process for `take_started`, so that its imports overlap the worker's own."""
    while _started_early:  # Of an engine that failed to start.
        _started_early.pop().stop()
    with contextlib.suppress(OSError):  # The later start reports it.
        _started_early.append(ReferenceProcess(max_memory))


def take_started() -> ReferenceProcess | None:
    """Hand over the process that was started early, if there is one."""
    return _started_early.pop() if _started_early else None
