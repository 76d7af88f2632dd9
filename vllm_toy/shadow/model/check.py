"""Step by step: whether tokens are copied for the reference, and where they go."""

import abc
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from vllm_toy.integration.checkpoint import NEW_WEIGHTS
from vllm_toy.integration.copies import fence
from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.model.ranks import STEPS_AHEAD, RankExchange
from vllm_toy.shadow.model.results import LiveResults
from vllm_toy.shadow.model.sample import CallId, PendingTokens, SampleSink
from vllm_toy.shadow.model.selection import SAMPLED_TOKENS, CapturedStep, TokenSelector
from vllm_toy.shadow.model.sender import Sender
from vllm_toy.trace.parts import RowSkip
from vllm_toy.trace.plans import Plan

_IN_VAIN_SECONDS = 0.001


class Equipment(NamedTuple):
    """What every rank's watch is made of."""

    taps: SampleSink
    picker: TokenSelector
    context: Context
    device: torch.device
    meeting: RankExchange | None  # Under tensor parallelism.
    has_new_weights: Callable[[], bool]


def _has_failed(take: CapturedStep) -> bool:
    return any(wish.segment.request.had_failed_step for wish in take.wishes)


class ModelCheck(abc.ABC):
    def __init__(self, equipment: Equipment) -> None:
        self._equipment = equipment
        self._step = 0
        self._is_urgent = False
        self._num_wished = 0
        # The step's requests that are checked in full, with the reason if no token can be judged.
        self._wanted: dict[RequestState, RowSkip | None] = {}

    def begin_step(self, segments: Sequence[Segment], in_full: Sequence[Segment]) -> Account:
        """Call it in every step, also without segments, so that all ranks count alike."""
        self._step += 1
        self._wanted = {x.request: self._equipment.picker.why_none(x) for x in in_full}
        if segments and not self._has_ended():
            self._plan(segments, in_full)
        return self._equipment.taps.account

    def _plan(self, segments: Sequence[Segment], in_full: Sequence[Segment]) -> None:
        picker = self._equipment.picker
        self._is_urgent = bool(in_full)
        if in_full:
            wishes, skipped = picker.everything(in_full)
        elif self._samples_now():
            wishes, skipped = picker.sample(segments, self._step)
        else:
            return
        self._note_plan(bool(wishes), skipped)
        self._num_wished = sum(len(wish.rows) for wish in wishes)
        has_drafts = any(segment.num_drafts for segment in segments)
        self._equipment.taps.begin_step(wishes, None if in_full else SAMPLED_TOKENS, has_drafts)

    def end_step(self) -> Account:
        taps = self._equipment.taps
        is_active = taps.is_active
        # A failed step leaves its tokens half copied.
        takes = [take for take in taps.end_step() if not _has_failed(take)] if is_active else []
        self._note_takes(takes)
        if is_active:
            self._pass_on(takes, fence(self._equipment.device))
        return taps.account

    def _note_takes(self, takes: list[CapturedStep]) -> None:  # noqa: B027
        """One rank notes for all what is to be judged of the requests that are checked in full."""

    def _has_ended(self) -> bool:
        return self._equipment.has_new_weights()

    def _note_plan(self, has_wishes: bool, skipped: Counter[RowSkip]) -> None:  # noqa: B027
        """One rank counts for all."""

    def flush(self, timeout: float) -> None:  # noqa: B027
        """Wait until what was copied has been judged."""

    def close(self) -> None:  # noqa: B027
        """At shutdown."""

    @abc.abstractmethod
    def _samples_now(self) -> bool: ...

    @abc.abstractmethod
    def _pass_on(self, takes: list[CapturedStep], wait_for_copies: Callable[[], None]) -> None: ...


class FollowerCheck(ModelCheck):
    """On the other ranks of a tensor-parallel engine, which only have more heads to add."""

    def __init__(self, equipment: Equipment, meeting: RankExchange) -> None:
        super().__init__(equipment)
        self._meeting = meeting
        self._writer = ThreadPoolExecutor(1, "vllm_toy heads")

    def _has_ended(self) -> bool:
        return super()._has_ended() or self._meeting.has_ended()

    def _samples_now(self) -> bool:
        return self._meeting.announced() == self._step

    def _pass_on(self, takes: list[CapturedStep], wait_for_copies: Callable[[], None]) -> None:
        def hand_over() -> None:
            with self._equipment.context.checker.contained():
                for number, take in enumerate(takes):
                    call = CallId(step, number)
                    self._meeting.hand_over(call, take.pieces, wait_for_copies)

        step = self._step
        self._writer.submit(hand_over)


class PassSize(NamedTuple):
    """A pass that the budget pays for waits for so many fresh tokens, but not for more steps."""

    tokens: int
    steps: int


class LeaderCheck(ModelCheck):
    def __init__(
        self,
        equipment: Equipment,
        courier: Sender,
        ledger: LiveResults,
        pace: PassSize,
        depths: set[int],
    ) -> None:
        """A token that missed the attention of one of `depths` cannot be judged."""
        super().__init__(equipment)
        self.courier = courier
        self._ledger = ledger
        self._pace = pace
        self._depths = depths
        self._is_gathering = False
        self._fresh = PassSize(0, 0)
        self._announced = 0

    def _has_ended(self) -> bool:
        if super()._has_ended():
            self.courier.end(RowSkip.NO_REFERENCE, NEW_WEIGHTS)
        return self.courier.has_ended

    def _note_plan(self, has_wishes: bool, skipped: Counter[RowSkip]) -> None:
        self._ledger.skip(skipped)
        if not has_wishes and not self._is_urgent:
            # Or a server with only such requests would try again in every step.
            self._is_gathering = False
            self._equipment.context.budget.spend(self._equipment.taps.account, _IN_VAIN_SECONDS)

    def _note_takes(self, takes: list[CapturedStep]) -> None:
        if not self._wanted or not self._equipment.context.checker.status.references_wanted:
            return
        taken: Counter[RequestState] = Counter()
        for wish in (wish for take in takes for wish in take.wishes):
            taken[wish.segment.request] += len(wish.rows)
        for request, left_out in self._wanted.items():
            # A step has room for only so many tokens, but one without any has lost them.
            num_tokens = 0 if left_out else max(1, taken[request])
            plan = Plan(request.label, part_tokens=num_tokens, left_out=left_out)
            self._equipment.context.checker.plan(plan, request.asks_for_check)

    def _payer(self) -> Account | None:
        budget = self._equipment.context.budget
        self._is_gathering |= budget.allows("model") and self.courier.is_free
        if self._is_gathering:
            return "model"
        return "spare" if budget.allows("spare") else None

    def _samples_now(self) -> bool:
        meeting = self._equipment.meeting
        if self._announced >= self._step:
            return self._announced == self._step
        payer = self._payer()
        if payer is None:
            return False
        self._equipment.taps.account = payer
        if meeting is not None:
            self._announced = self._step + STEPS_AHEAD
            meeting.announce(self._announced)
        return meeting is None

    def _pass_on(self, takes: list[CapturedStep], wait_for_copies: Callable[[], None]) -> None:
        num_copied = 0
        for number, take in enumerate(takes):
            if keys.TOKEN_IDS in take.pieces and take.depths >= self._depths:
                call = CallId(self._step, number)
                self.courier.add(PendingTokens.of(take, call, wait_for_copies, self._is_urgent))
                num_copied += len(take)
        num_wished = self._num_wished if self._is_urgent else sum(map(len, takes)) or 1
        self._ledger.skip({RowSkip.NOT_CAPTURED: num_wished - num_copied})
        if self._equipment.context.budget.unlimited:
            self.courier.flush(None)
        elif self._is_gathering and not self._is_urgent:
            self._gathered(num_copied)

    def _gathered(self, num_tokens: int) -> None:
        self._fresh = PassSize(self._fresh.tokens + num_tokens, self._fresh.steps + 1)
        if self._fresh.tokens >= self._pace.tokens or self._fresh.steps >= self._pace.steps:
            self.courier.pay(self._fresh.tokens)
            self._fresh = PassSize(0, 0)
            self._is_gathering = False

    def flush(self, timeout: float) -> None:
        self.courier.flush(timeout)

    def close(self) -> None:
        self.courier.end(RowSkip.SHUTDOWN)
        if self._equipment.meeting is not None:
            self._equipment.meeting.close()
