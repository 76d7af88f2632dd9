"""Which of a step's tokens to copy for the reference, and where they stand in a call."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from vllm_toy.integration.requests import Segment
from vllm_toy.integration.runners import Runner
from vllm_toy.trace.parts import RowSkip

SAMPLED_TOKENS = 8
_PREFILL_TOKENS = 4


class TokenSelection(NamedTuple):
    segment: Segment
    rows: range  # Within the segment.


def _why_not(segment: Segment, has_mrope: bool) -> RowSkip | None:
    request = segment.request
    if request.uses_lora:
        return RowSkip.LORA
    if request.has_prompt_embeds and segment.start < request.prompt_length:
        return RowSkip.NO_TOKEN
    if has_mrope and request.placeholders:
        return RowSkip.NO_POSITIONS
    return None


def _text_runs(segment: Segment) -> list[range]:
    """Its rows that come from the embedding table."""
    runs = []
    start = segment.start
    for place in sorted(segment.request.placeholders, key=lambda place: place.offset):
        runs.append(range(start, min(segment.end, place.offset)))
        start = max(start, place.offset + place.length)
    runs.append(range(start, segment.end))
    return [range(run.start - segment.start, run.stop - segment.start) for run in runs if run]


@dataclass
class TokenSelector:
    has_mrope: bool
    max_tokens: int  # Of one step.
    is_parity: bool = False

    def sample(
        self, segments: Sequence[Segment], seed: int
    ) -> tuple[list[TokenSelection], Counter[RowSkip]]:
        """One for each request. The first is to be copied, and its neighbours in the call."""
        chance = random.Random(seed)
        wishes = []
        for segment in segments:
            runs = [] if _why_not(segment, self.has_mrope) else _text_runs(segment)
            if not runs:
                continue
            # Only the last token has logits.
            latest = max(0, len(runs[-1]) - _PREFILL_TOKENS)
            first = chance.choice((latest, chance.randint(0, latest)))
            wishes.append(TokenSelection(segment, runs[-1][first : first + _PREFILL_TOKENS]))
        chance.shuffle(wishes)
        # So that the count stands for a fair sample, and is never zero for a server of only such.
        reason = _why_not(chance.choice(segments), self.has_mrope)
        return wishes, Counter([reason] if reason else [])

    def why_none(self, segment: Segment) -> RowSkip | None:
        """Why no token of the segment can be judged."""
        reason = _why_not(segment, self.has_mrope)
        return reason or (None if _text_runs(segment) else RowSkip.NO_TOKEN)

    def everything(
        self, segments: Sequence[Segment]
    ) -> tuple[list[TokenSelection], Counter[RowSkip]]:
        """As much as a step allows: the shortest first, and of a prompt its last tokens."""
        wishes = []
        skipped: Counter[RowSkip] = Counter()
        room = self.max_tokens
        for number, segment in enumerate(sorted(segments, key=lambda segment: segment.length)):
            reason = _why_not(segment, self.has_mrope)
            if reason is not None:
                skipped[reason] += segment.length
                continue
            runs = _text_runs(segment)
            num_text = sum(map(len, runs))
            kept = self._cut(segment, runs, max(room // (len(segments) - number), min(room, 1)))
            wishes += [TokenSelection(segment, run) for run in kept]
            room = max(0, room - sum(map(len, kept)))
            skipped[RowSkip.NO_TOKEN] += segment.length - num_text
            skipped[RowSkip.TOO_MANY] += num_text - sum(map(len, kept))
        return wishes, +skipped

    def _cut(self, segment: Segment, runs: list[range], room: int) -> list[range]:
        if self.is_parity and sum(map(len, runs)) > room:
            rows = segment.parity_rows() if segment.phase == "prefill" else range(segment.length)
            return [range(row, row + 1) for row in rows if any(row in run for run in runs)]
        kept: list[range] = []
        for run in reversed(runs):
            if room > 0:
                kept.insert(0, run[-room:])
            room -= len(run)
        return kept


@dataclass(eq=False)
class CapturedStep:
    """The wishes that one call of the model holds, and what has been copied for them."""

    wishes: list[TokenSelection]
    runs: list[slice]  # Among the call's flattened tokens.
    pieces: dict[str, list[Tensor]] = field(default_factory=dict)  # One for each run.
    called: list[str] = field(default_factory=list)
    depths: set[int] = field(default_factory=set)  # Of the attention kernels that were copied.
    # By the token's place among all that were wished for. None until logits have been seen.
    logits: dict[int, Tensor] | None = None

    def __len__(self) -> int:
        return sum(len(wish.rows) for wish in self.wishes)


def locate_in_call(
    wishes: Sequence[TokenSelection], runner: Runner, limit: int | None
) -> CapturedStep | None:
    """With a `limit`, only that many around the first wish, which few copies then reach."""
    offsets = {}
    for wish in wishes:
        placement = runner.placement(wish.segment)
        if placement is not None:
            offsets[wish.segment.request] = placement.offset

    def start_of(wish: TokenSelection) -> int:
        return offsets[wish.segment.request] + wish.rows.start

    placed = sorted((wish for wish in wishes if wish.segment.request in offsets), key=start_of)
    if not placed or (limit is not None and wishes[0].segment.request not in offsets):
        return None
    if limit is not None:
        placed = _around(placed, placed.index(wishes[0]), limit)
    runs: list[slice] = []
    for wish in placed:
        start = start_of(wish)
        stop = start + len(wish.rows)
        if runs and runs[-1].stop == start:
            start = runs.pop().start
        runs.append(slice(start, stop))
    return CapturedStep(placed, runs)


def _around(placed: list[TokenSelection], first: int, limit: int) -> list[TokenSelection]:
    kept = {}
    for index in [*range(first, len(placed)), *reversed(range(first))]:
        if limit <= 0:
            break
        wish = placed[index]
        kept[index] = wish._replace(rows=wish.rows[-limit:])
        limit -= len(wish.rows)
    return [kept[index] for index in sorted(kept)]
