"""What the serving thread hands to the checker, and how the checker turns that into findings."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Finding, Numbering
from vllm_toy.oracle.problem import sample_rows
from vllm_toy.trace.cases import ROPE_TENSORS, Case, rope_tensors
from vllm_toy.trace.parity import image_rows
from vllm_toy.trace.schema import Layer, Phase, Record, RowKey


class Checked(NamedTuple):
    record: Record
    case: Case
    parity: dict[int, RowKey] | None = None


class Crop(NamedTuple):
    """One sequence of a vision call: an image, or a tile of one."""

    request: str
    key: str | None  # Only for parity.


class CacheView(NamedTuple):
    """A request's K and V, `[S, Hkv, D]`, as read from the cache through some block table."""

    key: Tensor
    value: Tensor
    evidence: tuple[str, ...] = ()


@dataclass(kw_only=True)
class Job:
    layer: Layer
    phase: Phase
    numbering: Numbering
    tensors: dict[str, Tensor]  # Activations are [rows, heads, D].
    spec: dict[str, Any]
    rope: dict[str, Any] | None = None  # Keywords for `check_rope`.

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def run(self) -> Iterator[Checked]:
        raise NotImplementedError

    def _record(self, case: Case, finding: Finding, **more: Any) -> Record:
        layer, first_head = self.layer, self.numbering.head
        return Record(layer.name, layer.kind, case.stage, self.phase, finding, first_head, **more)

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
        return Checked(self._record(case, finding, request=request), case)


@dataclass(kw_only=True)
class DecoderJob(Job):
    request: str
    history: Literal["own", "cache"]
    keys: Sequence[Tensor]  # The history, in the pieces in which it arrived.
    values: Sequence[Tensor]
    history_bytes: int
    cache_views: list[CacheView] = field(default_factory=list)
    parity: dict[int, RowKey] | None = None

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.history_bytes * (1 + len(self.cache_views))

    def run(self) -> Iterator[Checked]:
        if self.rope is not None:
            case = Case(
                "rope",
                {name: self.tensors[name] for name in ROPE_TENSORS},
                self.rope,
                self.numbering,
            )
            yield Checked(self._record(case, case.check(), request=self.request), case)
        case = self._attention_case(
            key=torch.cat(list(self.keys)), value=torch.cat(list(self.values))
        )
        if (finding := case.check()).causes not in ((), ("kv_quantised",)):
            case, finding = self._blame_cache(case) or (case, finding)
        record = self._record(case, finding, request=self.request, history=self.history)
        yield Checked(record, case, self.parity)

    def _blame_cache(self, case: Case) -> tuple[Case, Finding] | None:
        for view in self.cache_views:
            if torch.equal(view.key, case.tensors["key"]) and torch.equal(
                view.value, case.tensors["value"]
            ):
                continue
            cached = {"cached_key": view.key, "cached_value": view.value}
            suspect = dataclasses.replace(case, tensors=case.tensors | cached)
            if (finding := suspect.check()).causes[:1] == ("kv_history",):
                return suspect, dataclasses.replace(
                    finding, evidence=(*view.evidence, *finding.evidence)
                )
        return None
