"""The thread that sends the copied tokens to the reference's process."""

import threading
import time
import weakref
from collections.abc import Callable

from torch import Tensor

from vllm_toy.log import logger
from vllm_toy.reference.source import NoReference, OwnError
from vllm_toy.shadow.checker import QUEUE_BYTES, start_thread
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.model.launcher import ProcessDied, ReferenceProcess
from vllm_toy.shadow.model.messages import JudgeReply, JudgeRequest, ReferenceSetup
from vllm_toy.shadow.model.ranks import RankExchange
from vllm_toy.shadow.model.results import LiveResults
from vllm_toy.shadow.model.sample import PendingTokens, batch_of
from vllm_toy.trace.parts import RowSkip

_SPARE_PER_PASS = 32
_URGENT_PER_PASS = 256
_BYTES_PER_PASS = 2**27
_SPARE_TOKENS = 64  # Older ones give way.
_POLL_SECONDS = 0.25
_MAX_DEATHS = 3


class Sender:
    """Queues copied tokens, and has them judged when the budget pays or the server is idle.

    Tokens of a full check are urgent, and go first. Sampled ones give way to newer ones.
    """

    def __init__(
        self,
        process: ReferenceProcess,
        setup: ReferenceSetup,
        results: LiveResults,
        context: Context,
        exchange: RankExchange | None,
        is_paused: Callable[[], bool],
        checkpoint_change: Callable[[], str | None],
    ) -> None:
        self.process = process
        self._setup = setup
        self.results = results
        self._budget = context.budget
        self._checker = context.checker
        self.exchange = exchange
        self._is_paused = is_paused
        self._checkpoint_change = checkpoint_change
        # The number of requests in the step that each was copied from.
        self._widths: weakref.WeakKeyDictionary[PendingTokens, int] = weakref.WeakKeyDictionary()
        self._changed = threading.Condition()
        # A second lock, for writes, so that a step never waits for the disk.
        self._recording = threading.Lock()
        self._last_cost = 0.0
        self._urgent: list[PendingTokens] = []
        self._sampled: list[PendingTokens] = []
        self._under_way: list[PendingTokens] = []
        self._newest_step = 0  # Of the copies that were added.
        self._is_ready = False
        self._was_ever_ready = False
        self._num_paid = 0  # The budget has paid for a pass over so many of the newest tokens.
        self._flushes = 0
        self._deaths = 0
        self.has_ended = False
        self._checker.waiting_tokens = self._waiting_tokens
        start_thread("sender", self._work)

    @property
    def is_free(self) -> bool:
        """Whether the reference is ready and has no pass to make."""
        return self._is_ready and not self._under_way and not self._num_paid

    def wait_until_ready(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._is_ready or self.has_ended, timeout)

    def add(self, pending: PendingTokens) -> None:
        """Queue one call's tokens. Called on the serving thread."""
        with self._changed:
            self._widths[pending] = len(self._checker.step.segments)
            self._newest_step = pending.call.step
            waiting = sum(each.nbytes for each in self._urgent)
            if self.has_ended:
                self.results.skip({RowSkip.NO_REFERENCE: len(pending.tokens)})
            elif not pending.is_urgent:
                self._sampled.append(pending)
                while _num_tokens(self._sampled) > _SPARE_TOKENS:
                    del self._sampled[0]
            elif waiting + pending.nbytes > QUEUE_BYTES and not self._budget.unlimited:
                self.results.skip({RowSkip.TOO_MANY: len(pending.tokens)})
            else:
                self._urgent.append(pending)
                self._changed.notify_all()

    def pay(self, num_tokens: int) -> None:
        """Order a pass over the newest `num_tokens` sampled tokens, even if the server is busy."""
        with self._changed:
            self._num_paid = num_tokens if self._sampled else 0
            self._changed.notify_all()

    def flush(self, timeout: float | None) -> None:
        """Wait until every queued token has been judged, whatever the budget says."""
        with self._changed:
            self._flushes += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting, timeout)
            self._flushes -= 1

    @property
    def _waiting(self) -> list[PendingTokens]:
        return [*self._under_way, *self._urgent, *self._sampled]

    def _waiting_tokens(self) -> list[str]:
        with self._changed:
            return [token.request for each in self._waiting for token in each.tokens]

    def end(self, skip: RowSkip, reason: str | None = None, is_lost: bool = True) -> None:
        """Stop for good, and count the waiting tokens as `skip`. No `reason` means a shutdown."""
        with self._recording, self._changed:
            if self.has_ended:
                return
            self.has_ended = True
            self.results.skip({skip: _num_tokens(self._waiting)})
            self._checker.abandon(self._waiting_tokens())
            self.results.set_running(False)
            if reason is not None:
                self.results.give_up(reason, is_lost)
            self._under_way = []
            self._urgent = []
            self._sampled = []
            self._changed.notify_all()
        if self.exchange is not None:
            self.exchange.end()
        self.process.stop()

    def _work(self) -> None:
        while not self.has_ended:
            try:
                self._send_next()
            except Exception as error:
                self._recover(error)

    def _recover(self, error: Exception) -> None:
        change = self._checkpoint_change()
        if change is not None:  # It may be the cause of any error.
            self.end(RowSkip.NO_REFERENCE, change)
        elif isinstance(error, ProcessDied):
            self._replace_process()
        elif isinstance(error, NoReference):
            # A model that the first reference refuses was unsupported from the start.
            self.end(RowSkip.NO_REFERENCE, str(error), is_lost=self._was_ever_ready)
        elif isinstance(error, OwnError):
            self._checker.count_error(error)
            self.end(RowSkip.NO_REFERENCE, str(error))
        else:
            self._checker.count_error(error)
            self.end(RowSkip.NO_REFERENCE, "shadow mode hit an error, which the log shows")

    def _ask(
        self, message: object, tensors: dict[str, Tensor]
    ) -> tuple[JudgeReply, dict[str, Tensor]]:
        """Ask the reference, and end the check if the checkpoint has changed on disk.

        The reference reads weights as it goes, so a reply counts only if none has changed.
        """
        reply = self.process.ask(message, tensors)
        change = self._checkpoint_change()
        if change is not None:
            self.end(RowSkip.NO_REFERENCE, change)
        return reply

    def _send_next(self) -> None:
        if not self._is_ready:
            self._set_up()
        start = time.thread_time()
        with self._changed:
            if self._changed.wait_for(self._is_due, _POLL_SECONDS):
                self._under_way = self._next_copies()
        if not self.process.is_running():
            raise ProcessDied
        self._budget.charge("overhead", time.thread_time() - start)
        if self._under_way:
            self._judge(self._under_way)
        if self.exchange is not None:
            with self._changed:
                step = self._newest_step
                waiting = {each.call for each in self._waiting}
            self.exchange.forget_before(step, waiting)

    def _set_up(self) -> None:
        self._ask(self._setup, {})
        if self._deaths:
            self._budget.charge("model", 0.0, in_process=self.process.cpu_seconds())
        with self._changed:
            self._is_ready = self._was_ever_ready = True
            self.results.set_running(not self.has_ended)
            self._changed.notify_all()

    def _is_due(self) -> bool:
        if self._flushes:
            return bool(self._urgent or self._sampled)
        # A pass that outlasts its lull is paid for, and such debts must not pile up.
        is_solvent = not self._budget.is_overdrawn("model", grace=2 * self._last_cost)
        has_time = self._num_paid > 0 or (self._budget.idle_seconds() > 0 and is_solvent)
        return not self._is_paused() and bool(self._urgent or (self._sampled and has_time))

    def _next_copies(self) -> list[PendingTokens]:
        """Take the next pass's tokens: the oldest urgent ones, or else the newest samples."""
        queue = self._urgent or self._sampled
        end = 0 if self._urgent else -1
        limit = _URGENT_PER_PASS if self._urgent else self._num_paid or _SPARE_PER_PASS
        copies = [queue.pop(end)]
        while queue and queue[end].called == copies[0].called:
            more = [*copies, queue[end]]
            if _num_tokens(more) > limit or sum(x.nbytes for x in more) > _BYTES_PER_PASS:
                break
            copies.append(queue.pop(end))
        return sorted(copies, key=lambda each: each.call)

    def _judge(self, copies: list[PendingTokens]) -> None:
        before = self._cpu_seconds()
        for each in list(copies):
            each.wait_for_copies()
            if self.exchange is not None and not self.exchange.join(each):
                self.results.skip({RowSkip.NOT_CAPTURED: len(each.tokens)})
                copies.remove(each)
        if not copies:
            self._finish()
            return
        batch = batch_of(copies)
        request = JudgeRequest(copies[0].called, list(batch.parity))
        reply, outputs = self._ask(request, batch.tensors)
        with self._recording:
            if not self.has_ended:  # Or they have been counted as skipped.
                self.results.add(batch, reply, outputs, max(self._widths[x] for x in copies))
            if not copies[0].is_urgent:
                now = self._cpu_seconds()
                self._last_cost = self._budget.charge(
                    "model", in_thread=now[0] - before[0], in_process=now[1] - before[1]
                )
            self._finish()

    def _cpu_seconds(self) -> tuple[float, float]:
        """The CPU time so far: of this thread with its watchdogs, and of the process."""
        return time.thread_time() + self.process.watchdog_seconds, self.process.cpu_seconds()

    def _finish(self) -> None:
        with self._changed:
            self._under_way = []
            self._num_paid = 0
            self._changed.notify_all()

    def _replace_process(self) -> None:
        if self.has_ended:
            return
        self._is_ready = False
        self._deaths += 1
        self.results.set_running(False)
        self.results.skip({RowSkip.NO_REFERENCE: _num_tokens(self._under_way)})
        self._finish()
        self.process.stop()
        if self._deaths == _MAX_DEATHS:
            self.end(RowSkip.NO_REFERENCE, f"its reference's process died {_MAX_DEATHS} times")
            return
        logger.warning("The process of shadow mode's reference died. Another takes its place.")
        try:
            self.process = ReferenceProcess(self._setup.max_memory)
        except OSError as error:
            self.end(RowSkip.NO_REFERENCE, f"its reference's process cannot start: {error}")


def _num_tokens(copies: list[PendingTokens]) -> int:
    return sum(len(each.tokens) for each in copies)
