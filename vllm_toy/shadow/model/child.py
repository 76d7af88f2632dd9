"""Starts and minds the reference's process. Workers are daemons, so it is a plain subprocess."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil
from torch import Tensor

from vllm_toy.oracle.parts.refusal import NoReference
from vllm_toy.shadow.model.messages import Answer, receive, send

_NICENESS = 10  # With less of a core than that gives, it would starve beside a busy CPU engine.
_POLL_SECONDS = 0.1
_STALL_SECONDS = 120.0
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # Habana's bridge would load with torch.
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class Died(Exception):
    """The process ended, or stopped answering. Another may do better."""


class Child:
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
    ) -> tuple[Answer, dict[str, Tensor]]:
        """Raises `NoReference` if no process would do better."""
        try:
            send(self._connection, message, tensors)
            self._wait()
            answer, outputs = receive(self._connection, Answer)
        except (OSError, EOFError, psutil.Error) as error:
            raise Died from error
        if answer.refusal is not None:
            raise NoReference(answer.refusal)
        return answer, outputs

    def _wait(self) -> None:
        seconds = self.cpu_seconds()
        worked_at = time.monotonic()
        is_answered = False
        while not is_answered:
            is_answered = self._connection.poll(_POLL_SECONDS)
            memory = self._process.memory_info()
            # The checkpoint's files are mapped, and the kernel can drop those pages.
            if memory.rss - memory.shared > self._max_memory:
                raise NoReference("its reference needs more than --toy-shadow-max-memory allows")
            if self.cpu_seconds() > seconds:
                seconds = self._seconds
                worked_at = time.monotonic()
            elif time.monotonic() - worked_at > _STALL_SECONDS:
                raise Died

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()
            self._process.wait()
