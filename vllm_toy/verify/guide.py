"""Reads from the tapes what the engine held for one request at each point."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.parts.layout import Inner, Point
from vllm_toy.oracle.parts.naming import is_in_decoder
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.subject import Observed
from vllm_toy.trace.tape import Index, Tape
from vllm_toy.verify.exchange import Answer

# Ranks that differ by more than this many roundings have gone separate ways.
_SAME = 3.0


class Origin(NamedTuple):
    """Where a request's first tokens were computed: in itself, or in one whose blocks it reused."""

    request: str  # The scheduler's id.
    length: int


class _Reading(NamedTuple):
    rows: Tensor  # [rows, width]
    is_own: Tensor  # [rows]


class _Sum(NamedTuple):
    over_ranks: bool
    with_residual: bool


class _ReadAs(NamedTuple):
    shape: torch.Size
    way: _Sum


class _Terms(NamedTuple):
    """Models differ in whether the residual, and the other ranks' shares, are still to be added."""

    hidden: list[_Reading]  # By rank.
    residual: list[_Reading] | None

    def add(self, way: _Sum) -> list[Tensor]:
        by_rank = [reading.rows for reading in self.hidden]
        if way.over_ranks:
            by_rank = [torch.stack(by_rank).sum(dim=0)]
        if way.with_residual and self.residual is not None:
            by_rank = [x + other.rows for x, other in zip(by_rank, self.residual, strict=False)]
        return by_rank

    def likeliest_sum(self, expected: Tensor) -> _Sum:
        """The part that follows is judged on the sum that is chosen, so no choice hides a fault."""
        first, *others = self.hidden
        # Ranks that agree hold no shares, and a result that is too small by their number is wrong.
        ranks_differ = any(not torch.equal(other.rows, first.rows) for other in others)
        ways = [
            _Sum(over_ranks, with_residual)
            for over_ranks in {False, ranks_differ}
            for with_residual in {self.residual is not None, False}
        ]
        if len(ways) == 1:
            return ways[0]

        def errors_of(way: _Sum) -> Tensor:
            """`[rows]`, of the rank that fits best."""
            by_rank = [(x - expected).norm(dim=1) for x in self.add(way)]
            return min(by_rank, key=lambda errors: float(errors.nanmedian().nan_to_num(torch.inf)))

        errors = torch.stack([errors_of(way) for way in ways])
        # Rows whose residual is zero fit two sums alike, and may be most.
        is_telling = errors.amax(dim=0) != errors.amin(dim=0)
        medians = errors.where(is_telling, torch.nan).nanmedian(dim=1).values
        return ways[int(medians.nan_to_num(torch.inf).argmin())]


class TapeGuide:
    def __init__(
        self,
        reference: Reference,
        tapes: Sequence[Tape],
        matches: Mapping[str, str],
        origins: Sequence[Origin],
    ) -> None:
        """The request itself is the last of `origins`."""
        self._reference = reference
        self._tapes = tapes
        self._matches = matches
        self._origins = origins
        self._read_as: dict[Point, _ReadAs] = {}
        # Once ranks differ in a row, later parts mix their inputs, and no reference is fair.
        self.parted_at: Point | None = None
        self._first_parted_token: int | None = None
        self._tower_has_parted = False

    def scored(self, positions: Tensor) -> Tensor:
        return self._before_parting(positions, has_tokens=True)

    @property
    def world_size(self) -> int:
        return len(self._tapes)

    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        has_tokens = is_in_decoder(self._reference, point.module)
        terms = self._terms(point, expected.shape)
        if terms is None:
            return None
        way = terms.likeliest_sum(expected)
        self._read_as[point] = _ReadAs(expected.shape, way)
        by_rank = terms.add(way)
        is_judged = terms.hidden[0].is_own
        is_judged = is_judged & self._before_parting(torch.arange(len(expected)), has_tokens)
        self._note_parting(point, by_rank, has_tokens)
        return Observed(dict(enumerate(by_rank)), is_judged)

    def held(self, point: Point, rank: int = 0) -> Tensor:
        """Once more, what `observed` found."""
        shape, way = self._read_as[point]
        terms = self._terms(point, shape)
        assert terms is not None
        return terms.add(way)[rank]

    def inner(self, module: str, num_rows: int) -> dict[Inner, Tensor]:
        """What was tapped inside an attention part, each as `[ranks, rows, width]`."""
        slots = self._tapes[0].index.pieces.get(self._matches.get(module, ""), {})
        found = {}
        for slot in Inner:
            if slot in slots:
                shape = torch.Size([num_rows, slots[slot][0].width])
                readings = self._read_all(module, slot, shape)
                if readings is not None:
                    found[slot] = torch.stack([reading.rows for reading in readings])
        return found

    def _terms(self, point: Point, shape: torch.Size) -> _Terms | None:
        slot = "output" if point.is_output else "input"
        hidden = self._read_all(point.module, slot, shape)
        if hidden is None:
            return None
        return _Terms(hidden, self._read_all(point.module, f"{slot}_residual", shape))

    def _before_parting(self, rows: Tensor, has_tokens: bool) -> Tensor:
        if self._tower_has_parted:
            return torch.zeros_like(rows, dtype=torch.bool)
        if self._first_parted_token is None or not has_tokens:
            return torch.ones_like(rows, dtype=torch.bool)
        return rows < self._first_parted_token

    def _note_parting(self, point: Point, by_rank: list[Tensor], has_tokens: bool) -> None:
        first, *others = by_rank
        limit = _SAME * self._reference.roundings.of_ops * first.norm(dim=1)
        for other in others:
            parted = ((other - first).norm(dim=1) > limit).nonzero().flatten().tolist()
            if not parted:
                continue
            self.parted_at = self.parted_at or point
            self._tower_has_parted |= not has_tokens
            earlier = len(first) if self._first_parted_token is None else self._first_parted_token
            self._first_parted_token = min(earlier, parted[0])

    def _read_all(self, module: str, slot: str, shape: torch.Size) -> list[_Reading] | None:
        if module not in self._matches:
            return None
        read = self._read_tokens if is_in_decoder(self._reference, module) else self._read_patches
        readings = []
        for tape in self._tapes:
            reading = read(tape, self._matches[module], slot, shape)
            if reading is None:
                return None
            readings.append(reading)
        return readings

    def _read_tokens(
        self, tape: Tape, module: str, slot: str, shape: torch.Size
    ) -> _Reading | None:
        """Of a token that was computed twice, as after preemption, the cache holds the last."""
        rows = torch.empty(shape)
        is_filled = torch.zeros(len(rows), dtype=torch.bool)
        is_own = torch.zeros_like(is_filled)
        for origin in self._origins:
            for start, stretch in tape.stretches(module, slot, origin.request):
                if stretch.shape[1] != rows.shape[1]:
                    return None
                kept = stretch[: max(0, min(origin.length, len(rows)) - start)]
                place = slice(start, start + len(kept))
                rows[place] = kept
                is_filled[place] = True
                is_own[place] = origin is self._origins[-1]
        return _Reading(rows, is_own) if is_filled.all() else None

    def _read_patches(
        self, tape: Tape, module: str, slot: str, shape: torch.Size
    ) -> _Reading | None:
        stretches = tape.stretches(module, slot, self._origins[-1].request)
        if not stretches:
            return None
        rows = torch.cat([stretch.rows for stretch in stretches])
        if rows.shape != shape:
            return None
        return _Reading(rows, torch.ones(len(rows), dtype=torch.bool))


def _common_length(tokens: Sequence[int], others: Sequence[int]) -> int:
    pairs = list(zip(tokens, others, strict=False))
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))


def origins_of(answer: Answer, answers: Sequence[Answer], index: Index) -> list[Origin] | None:
    """None unless the tape holds every token of the request."""
    spans = {span for call in index.calls for span in call}
    scheduled = {span.request for span in spans}
    origins = []
    missing = set(range(len(answer.fed)))
    donors = [x for x in answers if x.request.salt == answer.request.salt and x is not answer]
    for other in [*(donors if answer.num_cached else ()), answer]:
        # The engine adds a suffix to the id that its caller sees.
        ids = [x for x in scheduled if other.request_id in (x, x.rpartition("-")[0])]
        length = _common_length(other.fed, answer.fed)
        origins += [Origin(request, length) for request in ids]
        for span in spans:
            if span.request in ids:
                missing.difference_update(range(span.start, min(length, span.start + span.length)))
    return None if missing else origins
