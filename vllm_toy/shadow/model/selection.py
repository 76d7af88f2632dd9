"""Selects the tokens of a step to copy for the reference, and locates them in a model call."""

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
    """A run of one request's tokens to copy."""

    segment: Segment
    rows: range  # Within the segment.


def _skip_reason(segment: Segment, has_mrope: bool) -> RowSkip | None:
    """Why the reference cannot replay the segment's request, if so."""
    request = segment.request
    if request.uses_lora:
        return RowSkip.LORA
    if request.has_prompt_embeds and segment.start < request.prompt_length:
        return RowSkip.NO_TOKEN
    if has_mrope and request.placeholders:
        return RowSkip.NO_POSITIONS
    return None


def _text_runs(segment: Segment) -> list[range]:
    """The segment's rows that come from the embedding table, and not from an encoder."""
    runs = []
    start = segment.start
    for place in sorted(segment.request.placeholders, key=lambda place: place.offset):
        runs.append(range(start, min(segment.end, place.offset)))
        start = max(start, place.offset + place.length)
    runs.append(range(start, segment.end))
    return [range(run.start - segment.start, run.stop - segment.start) for run in runs if run]


@dataclass
class TokenSelector:
    """Selects tokens: a few at random for a sample, or all that fit for a full check."""

    has_mrope: bool
    max_tokens: int  # Of one step.
    is_parity: bool = False

    def sample(
        self, segments: Sequence[Segment], seed: int
    ) -> tuple[list[TokenSelection], Counter[RowSkip]]:
        """Make one selection for each request, in random order, and count a skipped request.

        The first selection is the one to copy, with its neighbours in the call. Every rank passes
        the same `seed`, and so selects the same tokens.
        """
        rng = random.Random(seed)
        selections = []
        for segment in segments:
            runs = [] if _skip_reason(segment, self.has_mrope) else _text_runs(segment)
            if not runs:
                continue
            # Only the last token has logits.
            latest = max(0, len(runs[-1]) - _PREFILL_TOKENS)
            first = rng.choice((latest, rng.randint(0, latest)))
            selections.append(TokenSelection(segment, runs[-1][first : first + _PREFILL_TOKENS]))
        rng.shuffle(selections)
        # So that the count stands for a fair sample, and is never zero for a server of only such.
        reason = _skip_reason(rng.choice(segments), self.has_mrope)
        return selections, Counter([reason] if reason else [])

    def why_unjudged(self, segment: Segment) -> RowSkip | None:
        """Why no token of the segment can be judged, if so."""
        reason = _skip_reason(segment, self.has_mrope)
        return reason or (None if _text_runs(segment) else RowSkip.NO_TOKEN)

    def everything(
        self, segments: Sequence[Segment]
    ) -> tuple[list[TokenSelection], Counter[RowSkip]]:
        """Select as much as a step allows, and count the rest by reason.

        The shortest segments go first. A prompt that does not fit keeps its last tokens.
        """
        selections = []
        skipped: Counter[RowSkip] = Counter()
        room = self.max_tokens
        for number, segment in enumerate(sorted(segments, key=lambda segment: segment.length)):
            reason = _skip_reason(segment, self.has_mrope)
            if reason is not None:
                skipped[reason] += segment.length
                continue
            runs = _text_runs(segment)
            num_text = sum(map(len, runs))
            kept = self._cut(segment, runs, max(room // (len(segments) - number), min(room, 1)))
            selections += [TokenSelection(segment, run) for run in kept]
            room = max(0, room - sum(map(len, kept)))
            skipped[RowSkip.NO_TOKEN] += segment.length - num_text
            skipped[RowSkip.TOO_MANY] += num_text - sum(map(len, kept))
        return selections, +skipped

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
    """The selections that one call of the model holds, and the tensors copied for them.

    Most runners make one call in a step. vllm-gaudi's makes several, and each gets its own.
    """

    selections: list[TokenSelection]
    runs: list[slice]  # Among the call's flattened tokens.
    pieces: dict[str, list[Tensor]] = field(default_factory=dict)  # One for each run.
    called: list[str] = field(default_factory=list)
    depths: set[int] = field(default_factory=set)  # Of the attention kernels that were copied.
    # By the token's place among the selected. None until logits have been seen.
    logits: dict[int, Tensor] | None = None

    def __len__(self) -> int:
        return sum(len(selection.rows) for selection in self.selections)


def locate_in_call(
    selections: Sequence[TokenSelection], runner: Runner, limit: int | None
) -> CapturedStep | None:
    """Find the selections in the call under way. Return None if it holds none to copy.

    With a `limit`, keep only that many tokens around the first selection, since neighbours take few
    copies.
    """
    offsets = {}
    for selection in selections:
        placement = runner.placement(selection.segment)
        if placement is not None:
            offsets[selection.segment.request] = placement.offset

    def start_of(selection: TokenSelection) -> int:
        return offsets[selection.segment.request] + selection.rows.start

    placed = sorted(
        (selection for selection in selections if selection.segment.request in offsets),
        key=start_of,
    )
    if not placed or (limit is not None and selections[0].segment.request not in offsets):
        return None
    if limit is not None:
        placed = _around(placed, placed.index(selections[0]), limit)
    runs: list[slice] = []
    for selection in placed:
        start = start_of(selection)
        stop = start + len(selection.rows)
        if runs and runs[-1].stop == start:
            start = runs.pop().start
        runs.append(slice(start, stop))
    return CapturedStep(placed, runs)


def _around(placed: list[TokenSelection], first: int, limit: int) -> list[TokenSelection]:
    kept = {}
    for index in [*range(first, len(placed)), *reversed(range(first))]:
        if limit <= 0:
            break
        selection = placed[index]
        kept[index] = selection._replace(rows=selection.rows[-limit:])
        limit -= len(selection.rows)
    return [kept[index] for index in sorted(kept)]
