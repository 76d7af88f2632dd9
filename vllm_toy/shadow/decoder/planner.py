"""Chooses which requests to follow in which decoder layers, and what to check in each step."""

import itertools
import math
import random
from collections.abc import Callable, Sequence

from vllm_toy.integration.requests import Requests, Segment
from vllm_toy.shadow.budget import TimeBudget
from vllm_toy.shadow.decoder.history import History, Task
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import SAMPLED_ROWS, turn_of
from vllm_toy.trace.schema import Phase, Skip

_MAX_FOLLOWED = 8
_HISTORY_BYTES = 2**25  # A longer request is followed in fewer KV heads.
# Short stays reach every layer soon. Long ones see late positions and old cache entries.
_PATIENCE = (2, 2, 8, 2, 2, 32, 2, math.inf)
# Heads x keys x head size in one check, unless a single KV head's group is larger.
_CHECK_ELEMENTS = 2**20
_CHECKS_PER_STEP: dict[Phase, int] = {"prefill": 4, "decode": 1}
# A layer this many checks behind is checked with the cache's history, which proves less.
_LAG = 2


class Planner:
    def __init__(
        self, taps: Sequence[DecoderTap], budget: TimeBudget, skip: Callable[[Skip], None]
    ) -> None:
        self._taps = taps
        self._budget = budget
        self._skip = skip
        self._followed: dict[tuple[str, DecoderTap], History] = {}
        self._patience = itertools.cycle(_PATIENCE)
        self._random = random.Random(0)
        self._unseen = set(taps)

    def __len__(self) -> int:
        return len(self._followed)

    def plan(self, requests: Requests) -> None:
        segments = requests.segments
        for tap in self._taps:
            tap.tasks = {}
        for (request_id, tap), history in list(self._followed.items()):
            segment = segments.get(request_id)
            if request_id in requests.ended or (segment and segment.start != history.length):
                del self._followed[request_id, tap]
        if self._budget.unlimited:
            self._plan_everything(list(segments.values()))
            return
        if self._followed and self._budget.is_overdrawn("history"):
            self._followed.popitem()
        if self._budget.allows("history"):
            self._follow([s for request_id, s in segments.items() if request_id in requests.ended])
        for (request_id, tap), history in self._followed.items():
            if request_id in segments:
                tap.tasks[request_id] = Task(segments[request_id], history)
        for phase, limit in _CHECKS_PER_STEP.items():
            count = min(limit, self._budget.affordable_checks(phase))
            if count or self._unseen:
                self._choose(phase, [s for s in segments.values() if s.phase == phase], count)

    def _plan_everything(self, segments: list[Segment]) -> None:
        for segment, tap in itertools.product(segments, self._taps):
            key, heads = (segment.request.id, tap), slice(0, tap.module.num_kv_heads)
            if key in self._followed or tap.can_join(segment):
                history = self._followed.setdefault(key, History(heads))
                tap.tasks[segment.request.id] = Task(segment, history, range(segment.length), heads)
            else:
                self._skip(Skip.NO_HISTORY)

    def _history(self, tap: DecoderTap, segment: Segment, patience: float = 0) -> History:
        tokens = max(segment.request.prompt_length, segment.end)
        fitting = _HISTORY_BYTES // (tokens * tap.bytes_per_kv_head)
        return History(
            turn_of(tap.module.num_kv_heads, fitting, self._random.getrandbits(16)), patience
        )

    def _follow(self, newcomers: list[Segment]) -> None:
        if not newcomers:
            return
        self._followed = {
            key: history for key, history in self._followed.items() if history.patience > 0
        }
        taken = {tap for _, tap in self._followed}
        free = sorted(
            (tap for tap in self._taps if tap not in taken), key=lambda tap: tap.turns["decode"]
        )
        for tap, segment in zip(
            free[: _MAX_FOLLOWED - len(self._followed)], itertools.cycle(newcomers)
        ):
            if tap.can_join(segment):
                self._followed[segment.request.id, tap] = self._history(
                    tap, segment, next(self._patience)
                )

    def _choose(self, phase: Phase, segments: list[Segment], count: int) -> None:
        if not segments:
            return
        fresh = [segment for segment in segments if segment.start == 0]
        options = []
        for tap in self._taps:
            own = [
                task.segment for task in tap.tasks.values() if task.segment.phase == phase
            ] or fresh
            if tap.can_join(segment := self._random.choice(own or segments)) or own:
                options.append((tap.turns[phase] + (0 if own else _LAG), tap, segment))
        options.sort(key=lambda option: option[0])
        # Every layer's first check is made at once, and paid for later.
        for index, (_, tap, segment) in enumerate(options):
            if index < count or tap in self._unseen:
                self._unseen.discard(tap)
                self._check(tap, segment)
        # Checks that the budget had room for, and that no layer could make.
        for _ in range(min(count, len(self._taps)) - len(options)):
            self._skip(Skip.NO_HISTORY)

    def _check(self, tap: DecoderTap, segment: Segment) -> None:
        task = tap.tasks.get(segment.request.id) or Task(segment, self._history(tap, segment))
        tap.tasks[segment.request.id] = task
        turn, held = tap.turns[segment.phase], task.history.kv_heads
        tap.turns[segment.phase] += 1
        task.history.patience -= 1
        fitting = _CHECK_ELEMENTS // (tap.group * segment.end * tap.module.head_size)
        heads = turn_of(held.stop - held.start, fitting, turn)
        task.kv_heads = slice(held.start + heads.start, held.start + heads.stop)
        # The last rows see the most keys, and the first lie at the boundary between chunks.
        slack = max(0, segment.length - SAMPLED_ROWS)
        first = (
            self._random.choice((slack, slack, 0, self._random.randint(0, slack)))
            if turn
            else slack
        )
        task.rows = range(first, min(segment.length, first + SAMPLED_ROWS))
