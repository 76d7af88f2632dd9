"""The jobs that the serving thread hands over, and the threads that run them and write the trace.

One thread checks. The other keeps the status, so that a long check never holds that up. Nothing
that fails here reaches the server.
"""

import abc
import collections
import contextlib
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.copies import fence
from vllm_toy.integration.requests import DecoderPhase
from vllm_toy.log import logger
from vllm_toy.oracle.finding import Finding, Numbering, Verdict
from vllm_toy.oracle.op import Case, Op
from vllm_toy.oracle.registry import OPS
from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.steps import StepInfo
from vllm_toy.text import printable
from vllm_toy.trace.recorder import Recorder, failure_kind
from vllm_toy.trace.schema import SKIP_REASONS, Layer, Plan, Record, RowKey, Skip, Status, add_plan
from vllm_toy.trace.writer import Priority, TraceWriter

QUEUE_BYTES = 2**28
_STATUS_SECONDS = 1.0
_TICK_SECONDS = 0.5
_LAST_JOB_SECONDS = 1.0
_MAX_UNWRITTEN_PLANS = 1024
_MAX_UNPLANNED = 8192


class JobResult(NamedTuple):
    """One finding of a job, with the tensors that reproduce it."""

    record: Record
    case: Case | None  # None for a finding that no tensors would reproduce.
    parity: dict[int, RowKey] | None = None


@dataclass(kw_only=True)
class CheckerJob(abc.ABC):
    """Work for the checker's thread, on copies that the serving thread has made."""

    is_asked: bool = False  # Its request asked for it, so the budget does not pay.
    request: str | None = None  # If it is of one request.

    @property
    @abc.abstractmethod
    def account(self) -> Account: ...

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def run(self) -> Iterator[JobResult]:
        """Make the checks. Called on the checker's thread, once the copies have arrived."""


@dataclass(kw_only=True)
class LayerJob(CheckerJob):
    """The checks of one call of one layer."""

    layer: Layer
    phase: Literal["vision", "audio"] | DecoderPhase
    numbering: Numbering
    # Activations are [rows, heads, D].
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def account(self) -> Account:
        return "vision" if self.phase == "audio" else self.phase

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def _record(
        self,
        op: Op,
        finding: Finding,
        request: str | None,
        history: Literal["own", "cache"] | None = None,
    ) -> Record:
        return Record(
            layer=self.layer.name,
            kind=self.layer.kind,
            stage=op.name,
            phase=self.phase,
            finding=finding,
            first_head=self.numbering.head,
            request=request,
            history=history,
        )


class _Queued(NamedTuple):
    job: CheckerJob
    nbytes: int
    wait_for_copies: Callable[[], None]
    estimate: float
    step: StepInfo


class Checker:
    """Runs one worker's jobs in order, and owns its trace and its counters."""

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
        # The request of each token that waits for the whole model's reference.
        self.waiting_tokens: Callable[[], list[str]] = list
        self.step = StepInfo({}, {})  # The one under way.
        self.counting = threading.Lock()
        self._plans: dict[str, Plan] = {}  # Not written yet, by request.
        self._priorities: dict[str, Priority] = {}
        self._abandoned: set[str] = set()
        # The latest requests of which a plan did not fit among the unwritten ones.
        self._unplanned: dict[str, None] = {}
        self._wake = threading.Event()
        self._is_closed = False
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
        self._written: Status | None = self.status.copy()  # None if the disk lacks it.
        self._written_at = 0.0
        start_thread("checker", self._work, may_use_all_cores=self._budget.unlimited)
        start_thread("status", self._keep_status)

    @contextlib.contextmanager
    def writing(self) -> Iterator[TraceWriter]:
        """Lend the trace's writer under a lock, since the sender's thread writes too."""
        with self._writer_lock:
            yield self._recorder.writer

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """Count an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self.count_error(error)

    def count_error(self, error: Exception) -> None:
        """Count an error, and log the first of its kind."""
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

    def submit(self, job: CheckerJob, wait_for_copies: Callable[[], None] | None = None) -> bool:
        """Queue the job, and return whether it fitted. With no budget limit, wait for it too.

        Any thread but the serving one has to bring the `fence` of the job's copies.
        """
        nbytes = job.nbytes
        if not self.admits(nbytes):
            return False
        estimate = 0.0 if job.is_asked else self._budget.reserve(job.account)
        entry = _Queued(job, nbytes, wait_for_copies or fence(self._device), estimate, self.step)
        with self._changed:
            self._queue.append(entry)
            self._queued_bytes += nbytes
            self._changed.notify_all()
        if self._budget.unlimited:
            self._drain(None)
        return True

    def plan(self, plan: Plan, is_asked: bool) -> None:
        """Note what is to be checked of a request. Call it before submitting those checks."""
        with self._changed:
            if plan.request in self._plans or len(self._plans) < _MAX_UNWRITTEN_PLANS:
                add_plan(self._plans, plan.request, plan)
                self._priorities[plan.request] = Priority.FAILURE if is_asked else Priority.ROUTINE
                if plan.request in self._unplanned:  # What is left would pass for its whole plan.
                    self._abandoned.add(plan.request)
            else:
                self._unplanned.pop(plan.request, None)
                self._unplanned[plan.request] = None
                if len(self._unplanned) > _MAX_UNPLANNED:
                    del self._unplanned[next(iter(self._unplanned))]
        self._wake.set()

    def abandon(self, requests: Iterable[str]) -> None:
        """Note that these requests had checks waiting, which will never be made."""
        with self._changed:
            self._abandoned.update(requests)

    def close(self) -> None:
        """Show readers that this worker has stopped. Call it after the last flush."""
        self._is_closed = True
        self._wake.set()
        with self.writing() as writer:
            writer.release_lock()

    def flush(self, timeout: float) -> None:
        """Wait for the queued jobs, and write the counters.

        Jobs that have not begun by the timeout are dropped, or their records would follow the
        counters.
        """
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
                entry = self._queue.pop()
                self._queued_bytes -= entry.nbytes
                self.status.dropped += 1
                if entry.job.request is not None:
                    self._abandoned.add(entry.job.request)

    def _drain(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            self._write_plans()  # A report must not see a request's checks before its plan.
            self._run(self._queue[0])
            with self._changed:
                self._queued_bytes -= self._queue.popleft().nbytes
                self._changed.notify_all()

    def _keep_status(self) -> None:
        while not self._is_closed:
            start = time.thread_time()
            with self.contained():
                self._write_status(_STATUS_SECONDS)
                self._tick()
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            self._budget.charge("overhead", time.thread_time() - start)

    def _tick(self) -> None:
        if time.monotonic() - self._ticked_at < _TICK_SECONDS:
            return
        self._ticked_at = time.monotonic()
        before = self.status.control
        self._touch_status()
        self.on_tick()
        if self.status.control != before:  # The operator is waiting for this answer.
            self._write_status(0)

    def _touch_status(self) -> None:
        with self._status_lock, self.writing() as writer:
            try:
                if self._written is not None:
                    writer.touch_status()
            except OSError:
                self._written = None

    def _run(self, entry: _Queued) -> None:
        start = time.thread_time()  # Waiting costs the server nothing.
        try:
            with torch.inference_mode():
                entry.wait_for_copies()
                for checked in entry.job.run():
                    entry.step.describe(checked.record)
                    self._record(checked)
        except Exception as error:
            self.count_error(error)
            self.skip(Skip.ERROR)
        seconds = time.thread_time() - start
        if not entry.job.is_asked:
            self._budget.settle(entry.job.account, entry.estimate, seconds)

    def _record(self, checked: JobResult) -> None:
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
            case = shlex.quote(str(self._recorder.writer.path / record.case))
            hint = f"\n  Reproduce it: vllm-toy check {printable(case)}"
        place = printable(record.place)
        logger.error("Shadow mode found a bug in %s.\n  %s%s", place, record.finding, hint)

    def _is_new(self, kind: object) -> bool:
        is_new = kind not in self._logged
        self._logged.add(kind)
        return is_new

    def _write_plans(self) -> None:
        """Write the waiting plans. Those that find no room count as pending, and are retried."""
        if not self._plans:
            return
        with self.writing() as writer:
            refused: set[Priority] = set()
            for request in list(self._plans):
                with self._changed:
                    if self._priorities[request] in refused:
                        continue
                    plan = self._plans.pop(request)
                    priority = self._priorities.pop(request)
                with contextlib.suppress(OSError):
                    if writer.add_plan(plan, priority):
                        continue
                refused.add(priority)
                with self._changed:
                    add_plan(self._plans, request, plan)
                    self._priorities[request] = priority

    def _count_pending(self) -> None:
        tokens = self.waiting_tokens()
        with self._changed:
            jobs = [entry.job.request for entry in self._queue]
            requests = {*tokens, *jobs, *self._plans, *self._abandoned}
        self.status.pending = len(jobs)
        self.status.part_pending = len(tokens)
        self.status.pending_requests = tuple(sorted(filter(None, requests)))

    def _write_status(self, min_age: float) -> None:
        self._write_plans()
        with self._status_lock:
            if time.monotonic() - self._written_at < min_age:
                return
            self._count_pending()
            with self.writing() as writer:
                # Under this lock, the counters hold no finding that is still being written.
                status = self.status.copy()
                if status == self._written:
                    return
                try:
                    writer.write_status(status)
                    self._written = status
                except OSError as error:
                    if self._written is not None:  # Every retry is the same error.
                        self.count_error(error)
                    self._written = None
            self._written_at = time.monotonic()


def start_thread(name: str, work: Callable[[], None], may_use_all_cores: bool = False) -> None:
    """Start a thread in which torch uses one core, unless it `may_use_all_cores`.

    A second OpenMP team would stop the model's from spinning, and slow every step.
    """
    threads = torch.get_num_threads()
    started = threading.Event()

    def run() -> None:
        # Reading comes first, because torch resets a thread's count on its first use.
        if torch.get_num_threads() > 1 and not may_use_all_cores:
            torch.set_num_threads(1)
        started.set()
        work()

    threading.Thread(target=run, name=f"vllm_toy {name}", daemon=True).start()
    started.wait()
    torch.set_num_threads(threads)  # That thread's count became the default of new ones.
