"""The thread that runs jobs and writes the trace. Nothing that fails here reaches the server."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vllm_toy.integration.copies import fence
from vllm_toy.log import logger
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import TimeBudget
from vllm_toy.shadow.jobs import Checked, Work
from vllm_toy.shadow.threads import start_thread
from vllm_toy.text import printable
from vllm_toy.trace.recorder import Recorder, failure_kind
from vllm_toy.trace.schema import SKIP_REASONS, Record, Skip
from vllm_toy.trace.writer import TraceWriter

QUEUE_BYTES = 2**28
_STATUS_SECONDS = 1.0
_TICK_SECONDS = 0.5
_LAST_JOB_SECONDS = 1.0
# If the model has every core, the checker takes one, and the other threads then wait for that.
_CPU_CONTENTION = 2.5


class _Queued(NamedTuple):
    job: Work
    nbytes: int
    wait_for_copies: Callable[[], None]
    estimate: float


class Checker:
    def __init__(
        self,
        recorder: Recorder,
        settings: Settings,
        budget: TimeBudget,
        device: torch.device,
        rank: int,
    ) -> None:
        self.status = recorder.status
        self.suspects: set[str] = set()  # Layers with a bug that no cause explained.
        self.on_tick: Callable[[], None] = lambda: None  # Called often, also when idle.
        self.counting = threading.Lock()
        self._ticked_at = 0.0
        self._writer_lock = threading.Lock()
        self._recorder = recorder
        self._settings = settings
        self._budget = budget
        self._device = device
        self._rank = rank
        self._queue: collections.deque[_Queued] = collections.deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._logged: set[object] = set()
        self._status_lock = threading.Lock()
        self._written = self.status.copy()
        self._written_at = 0.0
        threads = torch.get_num_threads()
        is_crowded = device.type == "cpu" and threads >= len(os.sched_getaffinity(0))
        self._weight = _CPU_CONTENTION if is_crowded else 1
        start_thread("checker", self._work, may_use_all_cores=self._budget.unlimited)

    @contextlib.contextmanager
    def writing(self) -> Iterator[TraceWriter]:
        """The reference's findings come from another thread."""
        with self._writer_lock:
            yield self._recorder.writer

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.count_error(error)

    def count_error(self, error: Exception) -> None:
        """The first of its kind is logged too."""
        with self._changed:
            self.status.errors += 1
        if self._is_new((type(error), getattr(error, "errno", None))):
            logger.error(
                "Shadow mode hit an error, and serving goes on. Repeats are only counted. %s",
                printable(f"{type(error).__name__}: {error}"),
                exc_info=None if isinstance(error, OSError) else error,
            )

    def skip(self, reason: Skip) -> None:
        """Count a check that was planned and could not be made."""
        with self._changed:
            self.status.skipped[reason.value] = self.status.skipped.get(reason, 0) + 1
        if reason != Skip.ERROR and self._is_new(reason):
            logger.warning(
                "Shadow mode skipped a check, because %s. Repeats are only counted.",
                SKIP_REASONS[reason],
            )

    def admits(self, nbytes: int) -> bool:
        """Whether a job of this size fits now. If not, it counts as dropped."""
        fits = self._budget.unlimited or self._queued_bytes + nbytes <= QUEUE_BYTES
        if not fits:
            self.status.dropped += 1
        return fits

    def submit(self, job: Work) -> bool:
        nbytes = job.nbytes
        if not self.admits(nbytes):
            return False
        estimate = 0.0 if job.is_asked else self._budget.reserve(job.account)
        entry = _Queued(job, nbytes, fence(self._device), estimate)
        with self._changed:
            self._queue.append(entry)
            self._queued_bytes += nbytes
            self._changed.notify_all()
        if self._budget.unlimited:
            self._drain(None)
        return True

    def flush(self, timeout: float) -> None:
        """Drops the checks that have not begun by then, or records would follow the counters."""
        if not self._drain(timeout):
            self._drop_waiting()
            self._write_status(0)  # In case we are killed while the last one runs.
            self._drain(_LAST_JOB_SECONDS)
        self._write_status(0)

    def write_status(self) -> None:
        self._write_status(0)

    def _drop_waiting(self) -> None:
        with self._changed:
            while len(self._queue) > 1:  # The first is running.
                self._queued_bytes -= self._queue.pop().nbytes
                self.status.dropped += 1

    def _drain(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                has_work = self._changed.wait_for(lambda: self._queue, _TICK_SECONDS)
            if has_work:
                self._run(self._queue[0])
                with self._changed:
                    self._queued_bytes -= self._queue.popleft().nbytes
                    self._changed.notify_all()
            self._tick()
            self._write_status(_STATUS_SECONDS)

    def _tick(self) -> None:
        if time.monotonic() - self._ticked_at < _TICK_SECONDS:
            return
        self._ticked_at = time.monotonic()
        before = self.status.control
        with self.contained():
            self.on_tick()
        if self.status.control != before:  # The operator is waiting for this answer.
            self._write_status(0)

    def _run(self, entry: _Queued) -> None:
        start = time.thread_time()  # Waiting costs the server nothing.
        try:
            with torch.inference_mode():
                entry.wait_for_copies()
                for checked in entry.job.run():
                    self._record(checked)
        except Exception as error:
            self.count_error(error)
            self.skip(Skip.ERROR)
        seconds = time.thread_time() - start
        if not entry.job.is_asked:
            self._budget.settle(entry.job.account, entry.estimate, self._weight * seconds)

    def _record(self, checked: Checked) -> None:
        record = checked.record
        record.rank = self._rank
        keep = OPS[record.stage].is_layer_output and self._settings.keeps_tensors(record.layer)
        with self.contained(), self.writing():
            self._recorder.add(record, checked.case, keep, checked.parity)
        if record.finding.verdict == Verdict.BUG:
            self._announce(record)

    def _announce(self, record: Record) -> None:
        if record.finding.causes == ("unexplained",):
            self.suspects.add(record.layer)
        if not self._is_new(failure_kind(record)):
            return
        hint = ""
        if record.case:
            hint = f"\n  Reproduce it: vllm-toy check {self._recorder.writer.path / record.case}"
        place = printable(record.place)
        logger.error("Shadow mode found a bug in %s.\n  %s%s", place, record.finding, hint)

    def _is_new(self, kind: object) -> bool:
        is_new = kind not in self._logged
        self._logged.add(kind)
        return is_new

    def _write_status(self, min_age: float) -> None:
        with self._status_lock:
            age = time.monotonic() - self._written_at
            if self.status == self._written or age < min_age:
                return
            status = self.status.copy()
            with self.contained(), self.writing() as writer:
                writer.write_status(status)
            # A failed write must not itself call for another.
            status.errors = self.status.errors
            self._written = status
            self._written_at = time.monotonic()
