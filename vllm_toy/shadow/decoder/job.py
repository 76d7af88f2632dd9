"""How the checker turns the copies from one decoder call into findings."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.shadow.decoder.cache_reader import CacheEvidence
from vllm_toy.shadow.decoder.delivery import Mapped, tokens_dropped
from vllm_toy.shadow.jobs import Checked, Job
from vllm_toy.trace.schema import RowKey


@dataclass(kw_only=True)
class DroppedJob(Job):
    request: str
    positions: range

    def run(self) -> Iterator[Checked]:
        heads = range(self.numbering.head, self.numbering.head + self.layer.num_heads)
        finding = tokens_dropped(self.positions, heads)
        yield Checked(self._record(ATTENTION, finding, self.request), None)


@dataclass(kw_only=True)
class DecoderJob(Job):
    spec: AttentionSpec
    rope: RopeSpec | None
    request: str
    history: Literal["own", "cache"]
    keys: Sequence[Tensor]  # The history, in the pieces in which it arrived.
    values: Sequence[Tensor]
    history_bytes: int
    parity: dict[int, RowKey] | None = None
    mapped: Mapped | None = None
    cache: CacheEvidence = field(default_factory=CacheEvidence)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.history_bytes * (1 + self.cache.num_histories)

    def run(self) -> Iterator[Checked]:
        if self.rope is not None:
            tensors = {name: self.tensors[name] for name in ROPE_TENSORS}
            case = Case(ROPE, tensors, self.rope, self.numbering)
            yield Checked(self._record(ROPE, case.judge(), self.request), case)
        attention = self._check_attention()
        causes = attention.record.finding.causes
        misplaced = self._check_slots(is_cache_blamed=causes[:1] == ("kv_history",))
        if misplaced is not None:
            yield Checked(self._record(ATTENTION, misplaced, self.request), None)
        yield attention

    def _check_slots(self, is_cache_blamed: bool) -> Finding | None:
        num_heads = self.tensors["query"].shape[1]
        heads = range(self.numbering.head, self.numbering.head + num_heads)
        finding = self.mapped.check(heads) if self.mapped else None
        if finding is None and self.cache.written and not is_cache_blamed:
            return self.cache.written.check(heads)
        return finding

    def _check_attention(self) -> Checked:
        history = KV(torch.cat(list(self.keys)), torch.cat(list(self.values)))
        tensors = self.tensors | {"key": history.key, "value": history.value}
        listed = self.cache.listed
        spec = self.spec if listed is None else listed.added_to(self.spec)
        case = Case(ATTENTION, tensors, spec, self.numbering)
        finding = case.judge()
        if finding.causes in ((), ("kv_quantised",)):
            return self._checked(case, finding)
        if listed is not None and finding.verdict == Verdict.BUG:
            finding = _with_evidence(finding, listed.evidence)
            if finding.causes[0] in ("wrong_keys", "kv_history"):
                return self._checked(case, finding)
        return self._blame_cache(case, history) or self._checked(case, finding)

    def _blame_cache(self, case: Case[AttentionSpec], history: KV) -> Checked | None:
        """The first view of the cache that explains the output, where our history does not."""
        for view in self.cache.views:
            held = view.held
            if torch.equal(held.key, history.key) and torch.equal(held.value, history.value):
                continue
            spec = dataclasses.replace(case.spec, cached_key=held.key, cached_value=held.value)
            suspect = dataclasses.replace(case, spec=spec)
            finding = suspect.judge()
            if finding.causes[:1] == ("kv_history",):
                return self._checked(suspect, _with_evidence(finding, view.evidence))
        return None

    def _checked(self, case: Case[AttentionSpec], finding: Finding) -> Checked:
        record = self._record(case.op, finding, self.request, self.history)
        return Checked(record, case, self.parity)


def _with_evidence(finding: Finding, evidence: tuple[str, ...]) -> Finding:
    return dataclasses.replace(finding, evidence=(*evidence, *finding.evidence))
