"""The engine's side of the check of the whole model: in which steps to copy tokens, and for whom.

`ModelCheck._follow_step` shows the steps. Under tensor parallelism every rank copies the same
tokens. The first rank leads: it decides when, and sends the tokens to the reference. The others
follow, and only add their heads and partial sums.
"""

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from vllm_toy.integration.checkpoint import NEW_WEIGHTS
from vllm_toy.integration.copies import fence
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.integration.verify_calls import has_new_weights
from vllm_toy.integration.worker import device_of
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.model.ranks import STEPS_AHEAD, RankExchange
from vllm_toy.shadow.model.sample import CallId, PendingTokens, SampleSink
from vllm_toy.shadow.model.selection import (
    SAMPLED_TOKENS,
    CapturedStep,
    TokenSelection,
    TokenSelector,
)
from vllm_toy.shadow.model.sender import Sender
from vllm_toy.trace.parts import RowSkip
from vllm_toy.trace.schema import Plan

# Charged for a sample that found no token to copy.
_EMPTY_SAMPLE_SECONDS = 0.001


class ModelCheck(abc.ABC):
    """What every rank does in a step."""

    def __init__(
        self, worker: Worker, context: Context, sink: SampleSink, selector: TokenSelector
    ) -> None:
        self._worker = worker
        self._device = device_of(worker)
        self._budget = context.budget
        self._checker = context.checker
        self._sink = sink
        self._selector = selector
        self._step = 0
        self._under_way: Iterator[None] = iter(())

    @property
    def is_copying(self) -> bool:
        """Whether the step under way has tokens to copy."""
        return self._sink.is_active

    def begin_step(self, segments: Sequence[Segment], in_full: Sequence[Segment]) -> Account | None:
        """Begin a step. Call it also for one without segments, so that all ranks count alike."""
        self._step += 1
        self._under_way = self._follow_step(segments, in_full)
        next(self._under_way)
        return self._sink.account if self.is_copying else None

    def end_step(self) -> Account | None:
        account = self._sink.account if self.is_copying else None
        next(self._under_way, None)
        return account

    def _follow_step(
        self, segments: Sequence[Segment], in_full: Sequence[Segment]
    ) -> Iterator[None]:
        """Take one step's tokens from the scheduler to the sender. The model runs at the `yield`.

        `in_full` are the segments whose every token is to be checked. Without any, the step is
        sampled if the budget allows.
        """
        selections: list[TokenSelection] = []
        try:
            if segments and not self._has_ended() and (in_full or self._samples_now()):
                # 1. Select the tokens, and count those that the reference cannot replay.
                if in_full:
                    selections, skipped = self._selector.everything(in_full)
                else:
                    selections, skipped = self._selector.sample(segments, seed=self._step)
                self._note_skipped(skipped, is_empty_sample=not (in_full or selections))

                # 2. Hook the modules.
                has_drafts = any(segment.num_drafts for segment in segments)
                self._sink.begin_step(selections, None if in_full else SAMPLED_TOKENS, has_drafts)
        except Exception as error:  # The hooks must still go, and the requests get their plans.
            self._checker.count_error(error)

        # 3. The model runs, and the sink copies the tokens' rows without waiting for the device.
        yield

        # 4. Collect the copies. A step that failed has left its tokens half copied.
        is_active = self._sink.is_active
        captured = [x for x in self._sink.end_step() if not _has_failed(x)] if is_active else []

        # 5. Record what is owed to each request, so that a token lost later bars its pass.
        if in_full:
            self._note_plans(in_full, captured)

        # 6. Hand the copies to another thread, which waits for them and asks the reference.
        if is_active:
            num_owed = sum(len(each.rows) for each in selections) if in_full else None
            self._send(captured, fence(self._device), num_owed)

    def _has_ended(self) -> bool:
        return has_new_weights(self._worker)

    @abc.abstractmethod
    def _samples_now(self) -> bool:
        """Whether to sample this step. All ranks must answer alike."""

    def _note_skipped(self, skipped: Counter[RowSkip], is_empty_sample: bool) -> None:  # noqa: B027
        """Count the tokens that were not selected. The leader does so for all ranks."""

    def _note_plans(  # noqa: B027
        self, in_full: Sequence[Segment], captured: list[CapturedStep]
    ) -> None:
        """Record how many tokens of each request are to be judged. Only the leader does."""

    @abc.abstractmethod
    def _send(
        self,
        captured: list[CapturedStep],
        wait_for_copies: Callable[[], None],
        num_owed: int | None,
    ) -> None:
        """Pass the copies on. `num_owed` counts a full check's tokens, and is None for a sample."""

    def flush(self, timeout: float) -> None:  # noqa: B027
        """Wait until the tokens that were copied have been judged."""

    def close(self) -> None:  # noqa: B027
        """End the check, at shutdown."""


def _has_failed(captured: CapturedStep) -> bool:
    return any(each.segment.request.had_failed_step for each in captured.selections)


class PassSize(NamedTuple):
    """A pass that the budget pays for waits for so many fresh tokens, but not for more steps."""

    tokens: int
    steps: int


class LeaderCheck(ModelCheck):
    """The check on the first rank, which keeps the budget and owns the reference's process."""

    def __init__(
        self,
        worker: Worker,
        context: Context,
        sink: SampleSink,
        selector: TokenSelector,
        sender: Sender,
        pass_size: PassSize,
    ) -> None:
        super().__init__(worker, context, sink, selector)
        self.sender = sender
        self.on_logits = sink.on_logits
        self._pass_size = pass_size
        self._is_gathering = False  # Tokens for a pass that the budget pays for.
        self._gathered = PassSize(0, 0)
        self._announced = 0  # The step that the other ranks were last told to sample.

    def _has_ended(self) -> bool:
        if super()._has_ended():
            self.sender.end(RowSkip.NO_REFERENCE, NEW_WEIGHTS)
        return self.sender.has_ended

    def _samples_now(self) -> bool:
        if self._announced >= self._step:
            return self._announced == self._step
        payer = self._payer()
        if payer is None:
            return False
        self._sink.account = payer
        exchange = self.sender.exchange
        if exchange is not None:
            self._announced = self._step + STEPS_AHEAD
            exchange.announce(self._announced)
        return exchange is None

    def _payer(self) -> Account | None:
        self._is_gathering |= self._budget.allows("model") and self.sender.is_free
        if self._is_gathering:
            return "model"
        return "spare" if self._budget.allows("spare") else None

    def _note_skipped(self, skipped: Counter[RowSkip], is_empty_sample: bool) -> None:
        self.sender.results.skip(skipped)
        if is_empty_sample:  # Or a server with only such requests would try again in every step.
            self._is_gathering = False
            self._budget.spend(self._sink.account, _EMPTY_SAMPLE_SECONDS)

    def _note_plans(self, in_full: Sequence[Segment], captured: list[CapturedStep]) -> None:
        if not self._checker.status.references_wanted:
            return
        num_copied: Counter[RequestState] = Counter()
        for segment, rows in (selection for each in captured for selection in each.selections):
            num_copied[segment.request] += len(rows)
        for segment in in_full:
            request = segment.request
            left_out = self._selector.why_unjudged(segment)
            # A step has room for only so many tokens, but a request without any has lost them.
            num_tokens = 0 if left_out else max(1, num_copied[request])
            plan = Plan(request.label, part_tokens=num_tokens, left_out=left_out)
            self._checker.plan(plan, request.asks_for_check)

    def _send(
        self,
        captured: list[CapturedStep],
        wait_for_copies: Callable[[], None],
        num_owed: int | None,
    ) -> None:
        is_urgent = num_owed is not None
        num_sent = 0
        for number, each in enumerate(captured):
            if self._sink.is_complete(each):
                call = CallId(self._step, number)
                self.sender.add(PendingTokens.of(each, call, wait_for_copies, is_urgent))
                num_sent += len(each)
        num_expected = (sum(map(len, captured)) or 1) if num_owed is None else num_owed
        self.sender.results.skip({RowSkip.NOT_CAPTURED: num_expected - num_sent})
        if self._budget.unlimited:
            self.sender.flush(None)
        elif self._is_gathering and not is_urgent:
            self._gather(num_sent)

    def _gather(self, num_tokens: int) -> None:
        """Count a sampled step, and pay for a pass once enough have come together."""
        tokens = self._gathered.tokens + num_tokens
        steps = self._gathered.steps + 1
        self._gathered = PassSize(tokens, steps)
        if tokens >= self._pass_size.tokens or steps >= self._pass_size.steps:
            self.sender.pay(tokens)
            self._gathered = PassSize(0, 0)
            self._is_gathering = False

    def flush(self, timeout: float) -> None:
        self.sender.flush(timeout)

    def close(self) -> None:
        self.sender.end(RowSkip.SHUTDOWN)
        if self.sender.exchange is not None:
            self.sender.exchange.close()


class FollowerCheck(ModelCheck):
    """The check on the other ranks of a tensor-parallel engine."""

    def __init__(
        self,
        worker: Worker,
        context: Context,
        sink: SampleSink,
        selector: TokenSelector,
        exchange: RankExchange,
    ) -> None:
        super().__init__(worker, context, sink, selector)
        self._exchange = exchange
        self._writer = ThreadPoolExecutor(1, "vllm_toy heads")

    def _has_ended(self) -> bool:
        return super()._has_ended() or self._exchange.has_ended()

    def _samples_now(self) -> bool:
        return self._exchange.announced() == self._step

    def _send(
        self,
        captured: list[CapturedStep],
        wait_for_copies: Callable[[], None],
        num_owed: int | None,
    ) -> None:
        step = self._step

        def hand_over() -> None:
            with self._checker.contained():
                for number, each in enumerate(captured):
                    self._exchange.hand_over(CallId(step, number), each.pieces, wait_for_copies)

        self._writer.submit(hand_over)
