"""Reads from the ranks' recordings what the engine held for one request at each point."""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules.activations import (
    EngineActivations,
    Held,
    Observed,
    Reading,
    differing_rows,
)
from vllm_toy.reference.layout import AttentionTensor, EngineModules, Point, in_turn
from vllm_toy.reference.module_map import ModuleMap, Stream
from vllm_toy.trace.recording import Recording, RecordingIndex, Span
from vllm_toy.verification.exchange import Answer
from vllm_toy.verification.tower_rows import Site, TowerRows
from vllm_toy.verification.traits import Trait


class TokenSource(NamedTuple):
    """Where a request's first tokens were computed: in itself, or in one whose blocks it reused."""

    request: str  # The scheduler's id.
    length: int
    # It was preempted, and computed the rows before this position again. Their logprobs stem from
    # the first time, so they do not follow from the rows on record.
    recomputed_until: int = 0


class RequestRows(NamedTuple):
    rows: Tensor  # [rows, width]
    is_own: Tensor  # [rows]
    is_filled: Tensor  # [rows]. The others are zero.


def engine_modules(index: RecordingIndex) -> EngineModules:
    return EngineModules(index.decoder, list(index.stacks), index.norms, index.modules)


def read_rows(
    recording: Recording,
    sources: Sequence[TokenSource],
    module: str,
    slot: str,
    positions: Sequence[int],
) -> RequestRows | None:
    """Read a request's rows at ascending `positions`, or None if the slot has none of its rows.

    If a token ran twice, as after preemption or a rejected draft, the last time counts.
    """
    found = None
    for source in sources:
        for start, stretch in recording.stretches(module, slot, source.request):
            if found is None:
                masks = torch.zeros(2, len(positions), dtype=torch.bool)
                found = RequestRows(torch.zeros(len(positions), stretch.shape[1]), *masks)
            if stretch.shape[1] != found.rows.shape[1]:
                return None
            stop = min(source.length, start + len(stretch))
            place = slice(bisect_left(positions, start), bisect_left(positions, stop))
            wanted = positions[place]
            if not wanted:
                continue
            if wanted[-1] - wanted[0] < len(wanted):
                found.rows[place] = stretch[wanted[0] - start : wanted[-1] - start + 1]
            else:
                found.rows[place] = stretch[torch.tensor(wanted) - start]
            found.is_filled[place] = True
            found.is_own[place] = source is sources[-1]
    return found


class _ReadAs(NamedTuple):
    shape: torch.Size
    reading: Reading
    filler: Tensor | None  # The reference's `[rows, width]`, for those that the engine skipped.


class RecordedActivations(EngineActivations):
    """The activations of one request, on every rank."""

    def __init__(
        self,
        modules: ModuleMap,
        rounding: float,
        recordings: Sequence[Recording],
        sources: Sequence[TokenSource],
    ) -> None:
        """Read the request that is the last of `sources`, whose prefix the others computed."""
        super().__init__(modules, rounding)
        self._recordings = recordings
        self._sources = sources
        self._read_as: dict[Point, _ReadAs] = {}
        # Once ranks differ in a row, later parts mix their inputs, and no reference is fair.
        self.parted_at: Point | None = None
        self._first_parted_token: int | None = None
        self._tower_has_parted = False
        self._is_filled: Tensor | None = None  # [tokens], at the latest point.
        self._num_rows = 0  # At that point.
        self._first_skipping: str | None = None
        self._tower_rows = TowerRows(recordings[0].index, sources[-1].request)
        self._real_frames: Tensor | None = None  # [sounds, frames], in the audio tower's layers.

    def padded(self, is_real: Tensor | None) -> None:
        self._real_frames = is_real

    def judged_outputs(self, positions: Tensor) -> Tensor:
        is_scored = self._before_parting(positions, has_tokens=True)
        is_scored &= positions >= self._sources[-1].recomputed_until
        return is_scored if self._is_filled is None else is_scored & self._is_filled[positions]

    @property
    def world_size(self) -> int:
        return len(self._recordings)

    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        has_tokens = self.modules.has_tokens(point.module)
        real_rows = self._real_rows(point, len(expected))
        if not has_tokens:
            self._locate(point, expected, real_rows)
        found = self._held(point, expected.shape)
        if found is None:
            return None
        held, first = found
        if has_tokens:
            self._is_filled = first.is_filled
        self._num_rows = len(expected)
        reading = self._reading(point, held, expected)
        by_rank = held.read(reading)
        filler = None
        if not first.is_filled.all():
            by_rank = [x.where(first.is_filled[:, None], expected) for x in by_rank]
        if has_tokens and not first.is_filled.all():
            # The first layer that skips tokens may still cache their keys, so a case needs them.
            layer = self.modules.layer_of(point.module)
            self._first_skipping = self._first_skipping or layer
            filler = expected.clone() if layer == self._first_skipping else None
        self._read_as[point] = _ReadAs(expected.shape, reading, filler)
        is_judged = first.is_own & self._before_parting(torch.arange(len(expected)), has_tokens)
        if real_rows:  # Nothing reads padding, so an engine may hold anything there.
            is_judged &= real_rows[0]
        self._note_parting(point, by_rank, has_tokens)
        return Observed(dict(enumerate(by_rank)), is_judged)

    def _real_rows(self, point: Point, num_rows: int) -> list[Tensor]:
        """Masks of an audio tower's rows: those with some real frame, and those with no other.

        They differ after pooling, if a sound ends inside a group of frames.
        """
        frames = self._real_frames
        if frames is None or self.modules.stream_of(point.module) != Stream.AUDIO:
            return []
        if num_rows % len(frames) or frames.numel() % num_rows:
            return []
        groups = frames.reshape(num_rows, -1)
        return [groups.any(dim=1), groups.all(dim=1)]

    def _locate(self, point: Point, expected: Tensor, real_rows: Sequence[Tensor]) -> None:
        path = self.modules.engine_paths.get(point.module)
        if path is not None:
            site = Site(self.modules.stream_of(point.module), point.turn, path, point.side)
            self._tower_rows.locate(self._recordings[0], site, expected, real_rows)

    def held(self, point: Point, rank: int = 0) -> Tensor:
        """Read again what `observed` found at `point`."""
        shape, reading, filler = self._read_as[point]
        found = self._held(point, shape)
        assert found is not None
        held, first = found
        rows = held.read(reading)[rank]
        return rows if filler is None else rows.where(first.is_filled[:, None], filler)

    def inner(self, module: str, num_rows: int, turn: int = 0) -> dict[AttentionTensor, Tensor]:
        """Return what was tapped inside an attention part, each as `[ranks, rows, width]`."""
        found = {}
        for slot in AttentionTensor if module in self.modules.engine_paths else ():
            by_rank = self._read_any_width(
                module, self.modules.engine_paths[module], slot, turn, num_rows
            )
            if by_rank is not None and by_rank[0].is_filled.all():
                found[slot] = torch.stack([x.rows for x in by_rank])
        return found

    def _held(self, point: Point, shape: torch.Size) -> tuple[Held, RequestRows] | None:
        """Return the ranks' tensors, and the first rank's rows for their masks."""
        path = self.modules.engine_paths.get(point.module)
        if path is None:
            return None
        hidden = self._read_all(point.module, path, point.side, point.turn, shape)
        if hidden is None:
            return None
        held = Held([x.rows for x in hidden], None)
        slot = f"{point.side}_residual"
        if (residual := self._read_all(point.module, path, slot, point.turn, shape)) is not None:
            dtype = getattr(torch, self._recordings[0].index.pieces[path][slot][0].dtype)
            held = Held(held.hidden, [x.rows for x in residual], dtype)
        return held, hidden[0]

    def _read_for_agreement(self, point: Point, path: str, slot: str) -> Sequence[Tensor] | None:
        by_rank = self._read_any_width(point.module, path, slot, point.turn, self._num_rows)
        return None if by_rank is None else [x.rows[x.is_filled] for x in by_rank]

    def _before_parting(self, rows: Tensor, has_tokens: bool) -> Tensor:
        if self._tower_has_parted:
            return torch.zeros_like(rows, dtype=torch.bool)
        if self._first_parted_token is None or not has_tokens:
            return torch.ones_like(rows, dtype=torch.bool)
        return rows < self._first_parted_token

    def _note_parting(self, point: Point, by_rank: list[Tensor], has_tokens: bool) -> None:
        differs = differing_rows(by_rank, self._rounding)
        if differs.any():
            self.parted_at = self.parted_at or point
            self._tower_has_parted |= not has_tokens
            earlier = len(differs) if self._first_parted_token is None else self._first_parted_token
            self._first_parted_token = min(earlier, int(differs.nonzero()[0]))

    def _read_any_width(
        self, module: str, path: str, slot: str, turn: int, num_rows: int
    ) -> list[RequestRows] | None:
        pieces = self._recordings[0].index.pieces.get(path, {}).get(slot)
        if not pieces:
            return None
        return self._read_all(module, path, slot, turn, torch.Size([num_rows, pieces[0].width]))

    def _read_all(
        self, module: str, path: str, slot: str, turn: int, shape: torch.Size
    ) -> list[RequestRows] | None:
        """Read a slot of the engine's `path` on every rank. `module` is the reference's name."""
        stream = self.modules.stream_of(module)
        by_rank = []
        for recording in self._recordings:
            if stream == Stream.TEXT:
                rows = self._read_tokens(recording, path, in_turn(slot, turn), shape)
            else:
                rows = self._read_tower(recording, Site(stream, turn, path, slot), shape)
            if rows is None:
                return None
            by_rank.append(rows)
        return by_rank

    def _read_tokens(
        self, recording: Recording, module: str, slot: str, shape: torch.Size
    ) -> RequestRows | None:
        found = read_rows(recording, self._sources, module, slot, range(shape[0]))
        if found is None or found.rows.shape != shape:
            return None
        may_skip = bool(recording.index.skipping) and shape[0] == self._sources[-1].length
        is_usable = found.is_filled.any() if may_skip else found.is_filled.all()
        return found if is_usable else None

    def _read_tower(
        self, recording: Recording, site: Site, shape: torch.Size
    ) -> RequestRows | None:
        found = self._tower_rows.read(recording, site, shape)
        if found is None:
            return None
        rows, is_filled = found
        return RequestRows(rows, is_filled, is_filled)


def common_length(tokens: Sequence[object], others: Sequence[object]) -> int:
    """Count the tokens, or characters, with which both start."""
    pairs = list(zip(tokens, others, strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _recomputed_until(index: RecordingIndex) -> Counter[str]:
    """Return by request how far it had come when it last went back. Drafts never go back."""
    slots = (pieces for by_slot in index.pieces.values() for pieces in by_slot.values())
    latest: dict[str, Span] = {}
    until: Counter[str] = Counter()
    for piece in max(slots, key=len, default=()):
        for span in (x for x in index.calls[piece.call] if x.length):
            last = latest.get(span.request)
            if last is not None and span.start <= last.start:
                until[span.request] = max(until[span.request], last.start + last.length)
            latest[span.request] = span
    return until


class RecordedRequests:
    """Says where in a recording the tokens of each answer were computed."""

    def __init__(self, answers: Sequence[Answer], index: RecordingIndex) -> None:
        self._spans: dict[str, set[Span]] = defaultdict(set)
        for span in itertools.chain(*index.calls):
            self._spans[span.request].add(span)
        self._recomputed = _recomputed_until(index)
        # The engine adds a suffix to the id that its caller sees.
        self._ids: dict[str, list[str]] = defaultdict(list)
        for scheduled in self._spans:
            for name in {scheduled, scheduled.rpartition("-")[0]}:
                self._ids[name].append(scheduled)
        self._by_salt: dict[str, list[Answer]] = defaultdict(list)
        for answer in answers:
            self._by_salt[answer.request.salt].append(answer)

    def sources_of(self, answer: Answer) -> list[TokenSource]:
        """Return the requests whose cached blocks this one may have used, and last itself."""
        others = self._by_salt[answer.request.salt] if answer.num_cached else ()
        return [
            TokenSource(
                scheduled, common_length(other.fed, answer.fed), self._recomputed[scheduled]
            )
            for other in [*(x for x in others if x is not answer), answer]
            for scheduled in self._ids[other.request_id]
        ]

    def paths_of(self, answer: Answer) -> set[Trait]:
        """Return which of the paths that only the scheduler decides this request took."""
        spans = [span for name in self._ids[answer.request_id] for span in self._spans[name]]
        length = len(answer.prompt)
        took = {
            Trait.CHUNKING: any(answer.num_cached < x.start < length for x in spans),
            Trait.SPECULATION: any(x.start >= length and x.length > 1 for x in spans),
            Trait.PREEMPTION: any(self._recomputed[x] for x in self._ids[answer.request_id]),
        }
        return {trait for trait, was_taken in took.items() if was_taken}

    def holds_all_of(self, answer: Answer) -> bool:
        missing = set(range(len(answer.fed)))
        for request, length, _ in self.sources_of(answer):
            for span in self._spans[request]:
                missing.difference_update(range(span.start, min(length, span.start + span.length)))
        return not missing
