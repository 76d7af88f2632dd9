"""What the serving thread hands to the checker, and how the checker turns that into findings."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.finding import Finding, Numbering, Verdict
from vllm_toy.shadow.decoder import delivery
from vllm_toy.trace.cases import LISTED_TENSORS, ROPE_TENSORS, Case, rope_tensors
from vllm_toy.trace.parity import image_rows
from vllm_toy.trace.schema import Layer, Phase, Record, RowKey, Stage


class Checked(NamedTuple):
    record: Record
    case: Case | None  # None for a finding that no tensors would reproduce.
    parity: dict[int, RowKey] | None = None


class Crop(NamedTuple):
    """One sequence of a vision call: an image, or a tile of one."""

    request: str
    key: str | None  # Only for parity.


class CacheView(NamedTuple):
    """A request's history, as read from the cache through some block table."""

    held: KV
    evidence: tuple[str, ...] = ()


class ListedView(NamedTuple):
    """What a decode kernel was told to attend to, where that is not what it should."""

    held: KV
    slots: Tensor  # [n]
    scheduled: Tensor  # [S]: the slot of each of the request's positions
    evidence: tuple[str, ...]

    def tensors(self) -> dict[str, Tensor]:
        position_of = {slot: position for position, slot in enumerate(self.scheduled.tolist())}
        positions = torch.tensor([position_of.get(slot, -1) for slot in self.slots.tolist()])
        return dict(zip(LISTED_TENSORS, (*self.held, positions), strict=True))


@dataclass(kw_only=True)
class Job:
    layer: Layer
    phase: Phase
    numbering: Numbering
    # Activations are [rows, heads, D].
    tensors: dict[str, Tensor] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    rope: dict[str, Any] | None = None  # Keywords for `check_rope`.

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def run(self) -> Iterator[Checked]:
        raise NotImplementedError

    def _record(self, stage: Stage, finding: Finding, **more: Any) -> Record:
        layer, first_head = self.layer, self.numbering.head
        return Record(layer.name, layer.kind, stage, self.phase, finding, first_head, **more)

    def _attention_case(self, **tensors: Tensor) -> Case:
        return Case(
            "attention", self.tensors | tensors, self.spec | {"layout": "NHD"}, self.numbering
        )


@dataclass(kw_only=True)
class VisionJob(Job):
    crops: list[Crop]  # One per sequence, or none if they are unknown.
    max_rows: int | None
    seed: int
    padded: bool = False  # The last of `seq_lens` is padding.

    def run(self) -> Iterator[Checked]:
        tensors, rows = self.tensors, {}
        lengths = [len(tensors["query"])]
        if "seq_lens" in tensors:
            lengths = tensors["seq_lens"].tolist()[: -1 if self.padded else None]
        if self.padded or self.max_rows is not None:
            rows["rows"] = sample_rows(lengths, self.max_rows, self.seed)
        if self.rope is not None:
            real = rope_tensors(tensors, sum(lengths))
            yield self._check(Case("rope", real, self.rope, self.numbering), lengths)
        keys = [
            (crop.key, length)
            for crop, length in zip(self.crops, lengths, strict=False)
            if crop.key
        ]
        yield self._check(self._attention_case(**rows), lengths)._replace(parity=image_rows(keys))

    def _check(self, case: Case, lengths: list[int]) -> Checked:
        finding, request = case.check(), None
        if self.crops and finding.worst is not None:
            ends = torch.tensor(lengths).cumsum(0).tolist()
            request = self.crops[bisect.bisect(ends, finding.worst.row)].request
        return Checked(self._record(case.stage, finding, request=request), case)


@dataclass(kw_only=True)
class DroppedJob(Job):
    request: str
    positions: range

    def run(self) -> Iterator[Checked]:
        heads = range(self.numbering.head, self.numbering.head + self.layer.num_heads)
        finding = delivery.tokens_dropped(self.positions, heads)
        yield Checked(self._record("attention", finding, request=self.request), None)


@dataclass(kw_only=True)
class DecoderJob(Job):
    request: str
    history: Literal["own", "cache"]
    keys: Sequence[Tensor]  # The history, in the pieces in which it arrived.
    values: Sequence[Tensor]
    history_bytes: int
    parity: dict[int, RowKey] | None = None
    mapped: delivery.Mapped | None = None
    written: delivery.Written | None = None
    listed: ListedView | None = None
    cache_views: list[CacheView] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        copies = 1 + len(self.cache_views) + (self.listed is not None)
        return super().nbytes + self.history_bytes * copies

    def run(self) -> Iterator[Checked]:
        if self.rope is not None:
            tensors = {name: self.tensors[name] for name in ROPE_TENSORS}
            case = Case("rope", tensors, self.rope, self.numbering)
            yield Checked(self._record("rope", case.check(), request=self.request), case)
        case, finding = self._check_attention()
        misplaced = self._check_slots(is_cache_blamed=finding.causes[:1] == ("kv_history",))
        if misplaced is not None:
            yield Checked(self._record("attention", misplaced, request=self.request), None)
        record = self._record("attention", finding, request=self.request, history=self.history)
        yield Checked(record, case, self.parity)

    def _check_slots(self, is_cache_blamed: bool) -> Finding | None:
        heads = range(self.numbering.head, self.numbering.head + self.tensors["query"].shape[1])
        finding = self.mapped.check(heads) if self.mapped else None
        if finding is None and self.written and not is_cache_blamed:
            return self.written.check(heads)
        return finding

    def _check_attention(self) -> tuple[Case, Finding]:
        history = KV(torch.cat(list(self.keys)), torch.cat(list(self.values)))
        listed = self.listed.tensors() if self.listed and len(self.listed.slots) else {}
        case = self._attention_case(key=history.key, value=history.value, **listed)
        finding = case.check()
        if finding.causes in ((), ("kv_quantised",)):
            return case, finding
        if self.listed is not None and finding.verdict == Verdict.BUG:
            finding = _with_evidence(finding, self.listed.evidence)
            if finding.causes[0] in ("wrong_keys", "kv_history"):
                return case, finding
        for view in self.cache_views:
            if all(map(torch.equal, view.held, history)):
                continue
            cached = {"cached_key": view.held.key, "cached_value": view.held.value}
            suspect = dataclasses.replace(case, tensors=case.tensors | cached)
            if (blamed := suspect.check()).causes[:1] == ("kv_history",):
                return suspect, _with_evidence(blamed, view.evidence)
        return case, finding


def _with_evidence(finding: Finding, evidence: tuple[str, ...]) -> Finding:
    return dataclasses.replace(finding, evidence=(*evidence, *finding.evidence))
