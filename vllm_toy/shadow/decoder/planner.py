"""Chooses which requests to follow in which decoder layers, and what to check in each step."""

import collections
import itertools
import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from vllm_toy.integration.requests import DecoderPhase, Requests, Segment
from vllm_toy.shadow.budget import TimeBudget
from vllm_toy.shadow.context import SAMPLED_ROWS, turn_of
from vllm_toy.shadow.decoder.history import KVHistory, LayerTask
from vllm_toy.shadow.decoder.sweep import SweepHit
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.trace.schema import Skip

_MAX_FOLLOWED = 8
_HISTORY_BYTES = 2**25  # A longer request is followed in fewer KV heads.
# Short stays reach every layer soon. Long ones see late positions and old cache entries.
_PATIENCE = (2, 2, 8, 2, 2, 32, 2, math.inf)
# Heads x keys x head size in one check, unless a single KV head's group is larger.
_CHECK_ELEMENTS = 2**20
_CHECKS_PER_STEP: dict[DecoderPhase, int] = {"prefill": 4, "decode": 1}
# A layer this many checks behind is checked with the cache's history, which proves less.
_LAG = 2


class _HistoryKey(NamedTuple):
    request_id: str
    tap: DecoderTap


class _Candidate(NamedTuple):
    turn: int  # The lowest goes first.
    tap: DecoderTap
    segment: Segment


def _forget_broken(followed: dict[_HistoryKey, KVHistory], requests: Requests) -> None:
    """Drop the histories that this step does not continue from where they end."""
    for key, history in list(followed.items()):
        segment = requests.segments.get(key.request_id)
        if segment is not None:
            history.drop_rejected(segment)
        has_gap = segment is not None and segment.start != history.length
        if has_gap or key.request_id in requests.ended:
            del followed[key]


class Planner:
    """Gives each decoder tap its tasks for a step, within the budget."""

    def __init__(
        self, taps: Sequence[DecoderTap], budget: TimeBudget, skip: Callable[[Skip], None]
    ) -> None:
        self.is_checking = False  # The step under way has a sampled check.
        self._taps = taps
        self._budget = budget
        self._skip = skip
        self._followed: dict[_HistoryKey, KVHistory] = {}
        self._followed_in_full: dict[_HistoryKey, KVHistory] = {}
        self._patience = itertools.cycle(_PATIENCE)
        self._random = random.Random(0)
        self._unseen = set(taps)

    def __len__(self) -> int:
        return len(self._followed) + len(self._followed_in_full)

    def plan(
        self,
        requests: Requests,
        in_full: Collection[Segment] = (),
        hits: collections.deque[SweepHit] | None = None,
    ) -> None:
        """Plan a step. `in_full` are checked in every layer and row, and `hits` come on top."""
        self.is_checking = False
        for tap in self._taps:
            tap.tasks = {}
        _forget_broken(self._followed, requests)
        _forget_broken(self._followed_in_full, requests)
        others = requests.checkable
        for _ in range(len(requests.segments) - len(others)):
            self._skip(Skip.STEP_FAILED)
        if in_full:
            self._plan_everything(in_full)
            taken = {segment.request.id for segment in in_full}
            others = {name: x for name, x in others.items() if name not in taken}
        if others:
            self._plan_histories(others, requests.ended)
            self._plan_checks(others.values())
            if hits:
                self._plan_hits(hits, others)

    def forget(self) -> None:
        """Plan nothing for this step, and give up every history."""
        self.is_checking = False
        self._followed = {}
        self._followed_in_full = {}
        for tap in self._taps:
            tap.tasks = {}

    def _plan_everything(self, segments: Collection[Segment]) -> None:
        is_asked = not self._budget.unlimited
        for segment, tap in itertools.product(segments, self._taps):
            key = _HistoryKey(segment.request.id, tap)
            if key not in self._followed_in_full and not tap.can_join(segment):
                self._skip(Skip.NO_HISTORY)
                continue
            heads = slice(0, tap.module.num_kv_heads)
            history = self._followed_in_full.setdefault(key, KVHistory(heads))
            rows = range(segment.length)
            tap.tasks[key.request_id] = LayerTask(segment, history, rows, heads, is_asked=is_asked)

    def _plan_hits(
        self, hits: collections.deque[SweepHit], segments: Mapping[str, Segment]
    ) -> None:
        """Check where a sweep saw an error, and pay later. A hit waits for a step of its phase."""
        for _ in range(len(hits)):
            hit = hits.popleft()
            in_phase = [segment for segment in segments.values() if segment.phase == hit.phase]
            if not in_phase:
                hits.append(hit)
                continue
            same = [segment for segment in in_phase if segment.request.id == hit.request_id]
            segment = (same or in_phase)[-1]
            heads = slice(hit.kv_head, hit.kv_head + 1)
            rows = range(segment.length)[-SAMPLED_ROWS:]
            hit.tap.tasks[segment.request.id] = LayerTask(segment, KVHistory(heads), rows, heads)

    def _plan_histories(self, segments: Mapping[str, Segment], ended: set[str]) -> None:
        if self._followed and self._budget.is_overdrawn("history"):
            self._followed.popitem()
        if self._budget.allows("history"):
            # A new request counts as ended, since its id may have been in use.
            self._follow([segments[name] for name in segments if name in ended])
        for (request_id, tap), history in self._followed.items():
            if request_id in segments:
                tap.tasks[request_id] = LayerTask(segments[request_id], history)

    def _plan_checks(self, segments: Collection[Segment]) -> None:
        for phase, limit in _CHECKS_PER_STEP.items():
            count = min(limit, self._budget.affordable_checks(phase))
            if count or self._unseen:
                in_phase = [segment for segment in segments if segment.phase == phase]
                self._choose(phase, in_phase, count)

    def _history(self, tap: DecoderTap, segment: Segment, patience: float = 0) -> KVHistory:
        tokens = max(segment.request.prompt_length, segment.end)
        fitting = _HISTORY_BYTES // (tokens * tap.bytes_per_kv_head)
        kv_heads = turn_of(tap.module.num_kv_heads, fitting, self._random.getrandbits(16))
        return KVHistory(kv_heads, patience)

    def _follow(self, newcomers: list[Segment]) -> None:
        if not newcomers:
            return
        self._followed = {
            key: history for key, history in self._followed.items() if history.patience > 0
        }
        taken = {key.tap for key in self._followed}
        free = [tap for tap in self._taps if tap not in taken]
        free.sort(key=lambda tap: tap.turns["decode"])
        room = _MAX_FOLLOWED - len(self._followed)
        for tap, segment in zip(free[:room], itertools.cycle(newcomers)):
            if tap.can_join(segment):
                history = self._history(tap, segment, next(self._patience))
                self._followed[_HistoryKey(segment.request.id, tap)] = history

    def _choose(self, phase: DecoderPhase, segments: list[Segment], count: int) -> None:
        if not segments:
            return
        candidates = self._candidates(phase, segments)
        # Every layer's first check is made at once, and paid for later.
        for index, candidate in enumerate(candidates):
            if index < count or candidate.tap in self._unseen:
                self._unseen.discard(candidate.tap)
                self._check(candidate.tap, candidate.segment)
        # Checks that the budget had room for, and that no layer could make.
        for _ in range(min(count, len(self._taps)) - len(candidates)):
            self._skip(Skip.NO_HISTORY)

    def _candidates(self, phase: DecoderPhase, segments: list[Segment]) -> list[_Candidate]:
        """A candidate for each layer that could make a check, the most urgent first."""
        fresh = [segment for segment in segments if segment.start == 0]
        candidates = []
        for tap in self._taps:
            sampled = [task.segment for task in tap.tasks.values() if not task.is_asked]
            followed = [segment for segment in sampled if segment.phase == phase]
            own = followed or fresh  # Those whose whole history we would have seen arrive.
            segment = self._random.choice(own or segments)
            if own:
                candidates.append(_Candidate(tap.turns[phase], tap, segment))
            elif tap.can_join(segment):
                candidates.append(_Candidate(tap.turns[phase] + _LAG, tap, segment))
        return sorted(candidates, key=lambda candidate: candidate.turn)

    def _check(self, tap: DecoderTap, segment: Segment) -> None:
        self.is_checking = True
        task = tap.tasks.get(segment.request.id) or LayerTask(segment, self._history(tap, segment))
        tap.tasks[segment.request.id] = task
        turn = tap.turns[segment.phase]
        tap.turns[segment.phase] += 1
        task.history.patience -= 1
        held = task.history.kv_heads
        fitting = _CHECK_ELEMENTS // (tap.group * segment.end * tap.module.head_size)
        heads = turn_of(held.stop - held.start, fitting, turn)
        task.kv_heads = slice(held.start + heads.start, held.start + heads.stop)
        task.rows = self._rows(segment, turn)

    def _rows(self, segment: Segment, turn: int) -> range:
        # The last rows see the most keys, and the first lie at the boundary between chunks.
        latest = max(0, segment.length - SAMPLED_ROWS)
        first = latest
        if turn:
            anywhere = self._random.randint(0, latest)
            first = self._random.choice((latest, latest, 0, anywhere))
        return range(first, min(segment.length, first + SAMPLED_ROWS))
