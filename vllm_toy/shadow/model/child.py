"""Starts and minds the reference's process. Workers are daemons, so it is a plain subprocess."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import psutil
from torch import Tensor

from vllm_toy.reference.refusal import NoReference, OwnError
from vllm_toy.shadow.model.messages import JudgeReply, receive, send

_NICENESS = 10  # With less of a core than that gives, it would starve beside a busy CPU engine.
_POLL_SECONDS = 0.1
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
    """The process ended, or stopped answering. Another may do better."""


class ReferenceProcess:
    def __init__(self, max_memory: int) -> None:
        self._max_memory = max_memory
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = psutil.Popen(
                # -P: a folder of the user's must not stand in for a package.
                [sys.executable, "-P", "-m", "vllm_toy.shadow.model.process", str(theirs.fileno())],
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

    def ask(
        self, message: object, tensors: Mapping[str, Tensor]
    ) -> tuple[JudgeReply, dict[str, Tensor]]:
        """Raises `NoReference` or `OwnError` if no process would do better."""
        is_answered = threading.Event()
        threading.Thread(
            target=self._mind, args=[is_answered], name="vllm_toy watchdog", daemon=True
        ).start()
        try:
            send(self._connection, message, tensors)
            answer, outputs = receive(self._connection, JudgeReply)
            self._note_memory()
        except (OSError, EOFError, psutil.Error) as error:
            if not self._is_too_large:
                raise ProcessDied from error
        finally:
            is_answered.set()
        if self._is_too_large:
            raise NoReference("its reference needs more than --toy-shadow-max-memory allows")
        if answer.refusal is not None:
            raise (OwnError if answer.is_own_error else NoReference)(answer.refusal)
        return answer, outputs

    def _note_memory(self) -> None:
        memory = self._process.memory_info()
        # The checkpoint's files are mapped, and the kernel can drop those pages.
        self._is_too_large |= memory.rss - memory.shared > self._max_memory

    def _mind(self, is_answered: threading.Event) -> None:
        """Kill a process that stalls or outgrows its cap. That ends a blocked send or receive."""
        seconds = self.cpu_seconds()
        idle = 0.0  # Counted in polls, since the clock also runs while this process is stopped.
        with contextlib.suppress(psutil.Error):
            while not is_answered.wait(_POLL_SECONDS):
                self._note_memory()
                before, seconds = seconds, self.cpu_seconds()
                idle = 0.0 if seconds > before else idle + _POLL_SECONDS
                if self._is_too_large or idle > _STALL_SECONDS:
                    self._process.kill()
                    return

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()
            self._process.wait(_EXIT_SECONDS)
