"""How the checker turns the copies from one decoder call into findings."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.drafts import RejectedDrafts
from vllm_toy.oracle.attention.layer_options import AttentionOptions
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.check import closest
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec, as_positions
from vllm_toy.shadow.decoder.cache_reader import CacheEvidence, CacheView
from vllm_toy.shadow.decoder.delivery import SlotMapping, tokens_dropped
from vllm_toy.shadow.decoder.exercised import not_exercised
from vllm_toy.shadow.decoder.images import check_image_is_whole, with_image_mask
from vllm_toy.shadow.decoder.options import OptionsMismatch
from vllm_toy.shadow.decoder.quantised import QuantisedCache
from vllm_toy.shadow.jobs import JobResult, LayerJob
from vllm_toy.trace.schema import RowKey

# The causes of a check that found nothing wrong with the kernel.
SOUND_CAUSES = ((), ("kv_quantised",))


@dataclass(kw_only=True)
class DroppedJob(LayerJob):
    request: str
    positions: range

    def run(self) -> Iterator[JobResult]:
        heads = range(self.numbering.head, self.numbering.head + self.layer.num_heads)
        finding = tokens_dropped(self.positions, heads)
        yield JobResult(self._record(ATTENTION, finding, self.request), None)


@dataclass(kw_only=True)
class DecoderJob(LayerJob):
    spec: AttentionSpec
    rope: Sequence[RopeSpec]  # Any one of these rotations is right.
    request: str
    history: Literal["own", "cache"]
    keys: Sequence[Tensor]  # The history, in the pieces in which it arrived.
    values: Sequence[Tensor]
    history_bytes: int
    num_cached: int  # Tokens of the history that came before this call.
    images: Sequence[range] | None = None  # Positions that see each other. None in a causal layer.
    overshoot: RejectedDrafts | None = (
        None  # If so, positions count drafts that may have been rejected.
    )
    built: AttentionOptions | None = None  # What the engine built the layer with.
    other_windows: Sequence[int | None] = ()  # As right as the spec's.
    parity: dict[int, RowKey] | None = None
    mapped: SlotMapping | None = None
    quantised: QuantisedCache | None = None
    cache: CacheEvidence = field(default_factory=CacheEvidence)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.history_bytes * (1 + self.cache.num_histories)

    @property
    def _heads(self) -> range:
        return range(self.numbering.head, self.numbering.head + self.tensors["query"].shape[1])

    @property
    def _positions(self) -> range:
        first = self.spec.query_offset
        assert isinstance(first, int)
        return range(first, first + len(self.tensors["query"]))

    def run(self) -> Iterator[JobResult]:
        if self.overshoot is not None:
            self._move_back(self.overshoot.tokens())
        if self.rope:
            yield self._check_rope()
        received = KV(torch.cat(list(self.keys)), torch.cat(list(self.values)))
        attention = self._check_options(received)
        causes = attention.record.finding.causes
        misplaced = self._check_slots(is_cache_blamed=causes[:1] == ("kv_history",))
        cut = check_image_is_whole(
            self.images or (), self._positions, len(received.key), self._heads
        )
        for finding in (misplaced, self._check_range(received), cut):
            if finding is not None:
                yield JobResult(self._record(ATTENTION, finding, self.request), None)
        yield attention

    def _move_back(self, rejected: int) -> None:
        """The call's tokens took the place of the last `rejected` before them."""
        self.overshoot = None
        if not rejected:
            return
        start = self.num_cached - rejected

        def without_rejected(pieces: Sequence[Tensor]) -> list[Tensor]:
            whole = torch.cat(list(pieces))
            return [whole[:start], whole[self.num_cached :]]

        self.keys = without_rejected(self.keys)
        self.values = without_rejected(self.values)
        self.num_cached = start
        self.spec = dataclasses.replace(self.spec, query_offset=self._positions.start - rejected)
        self.numbering = self.numbering._replace(row=self.numbering.row - rejected)
        self.rope = [_moved_back(rotation, rejected) for rotation in self.rope]
        # The new tokens' slots were looked up too far on. The views begin at the right place.
        self.mapped = None
        self.cache = CacheEvidence(views=[_shortened(view, rejected) for view in self.cache.views])

    def _check_rope(self) -> JobResult:
        tensors = {name: self.tensors[name] for name in ROPE_TENSORS}
        case = Case(ROPE, tensors, closest(list(tensors.values()), self.rope), self.numbering)
        return JobResult(self._record(ROPE, case.judge(), self.request), case)

    def _check_slots(self, is_cache_blamed: bool) -> Finding | None:
        finding = self.mapped.check(self._heads) if self.mapped else None
        if finding is None and self.cache.written and not is_cache_blamed:
            return self.cache.written.check(self._heads)
        return finding

    def _check_range(self, received: KV) -> Finding | None:
        if self.quantised is None:
            return None
        return self.quantised.check_range(received, self._heads, self.numbering.row)

    def _check_options(self, received: KV) -> JobResult:
        """Check attention. If it fails, try the other right windows, then the engine's options."""
        checked = self.check_attention(received)
        for window in self.other_windows:
            if checked.record.finding.causes not in SOUND_CAUSES:
                other = self._check_as(dataclasses.replace(self.spec, window=window), received)
                checked = min(checked, other, key=_severity)
        finding = checked.record.finding
        if self.built is None or finding.causes in SOUND_CAUSES:
            return checked
        mismatch = OptionsMismatch.between(self.built, AttentionOptions.of(self.spec))
        if mismatch is None:
            return checked
        as_built = self._check_as(self.built.applied_to(self.spec), received)
        if _severity(as_built) >= _severity(checked):
            return checked
        finding = dataclasses.replace(
            finding,
            verdict=Verdict.BUG,
            causes=mismatch.causes,
            evidence=(f"Cause: {mismatch.words}. The output matches the layer as it was built.",),
        )
        return checked._replace(record=dataclasses.replace(checked.record, finding=finding))

    def _check_as(self, spec: AttentionSpec, received: KV) -> JobResult:
        return dataclasses.replace(self, spec=spec).check_attention(received)

    def check_attention(self, received: KV) -> JobResult:
        case = self._case(received)
        finding = case.judge()
        if finding.causes in SOUND_CAUSES:
            return self._checked(case, finding)
        listed = self.cache.listed
        if listed is not None and finding.verdict == Verdict.BUG:
            finding = _with_evidence(finding, listed.evidence)
            if finding.causes[0] in ("wrong_keys", "kv_history"):
                return self._checked(case, finding)
        return (
            self._with_fresh_tokens(case, received)
            or self._blame_cache(case)
            or self._checked(case, finding)
        )

    def _case(self, received: KV) -> Case[AttentionSpec]:
        listed = self.cache.listed
        spec = with_image_mask(self.spec, self.images or (), self._positions, len(received.key))
        if listed is not None:
            spec = listed.added_to(spec)
        query = self.tensors["query"]
        history = received
        if self.quantised is not None:
            query = self.quantised.query(query)
            held = self.cache.views[0].held if self.cache.views else received
            history = self.quantised.history(received, self.quantised.held(held))
            dtype = spec.dtype if self.quantised.scales.query is None else spec.cache_dtype
            spec = dataclasses.replace(spec, dtype=dtype, history_is_quantised=True)
        tensors = self.tensors | {"query": query, "key": history.key, "value": history.value}
        return Case(ATTENTION, tensors, spec, self.numbering)

    def _held(self, view: CacheView) -> KV:
        return view.held if self.quantised is None else self.quantised.held(view.held)

    def _with_fresh_tokens(self, case: Case[AttentionSpec], received: KV) -> JobResult | None:
        """A prefill kernel may take the new K and V from its arguments, and not from the cache."""
        if self.quantised is None or self.phase != "prefill":
            return None
        tensors = dict(case.tensors)
        for name, fresh in received._asdict().items():
            tensors[name] = torch.cat([tensors[name][: self.num_cached], fresh[self.num_cached :]])
        other = dataclasses.replace(case, tensors=tensors)
        finding = other.judge()
        return self._checked(other, finding) if finding.causes in SOUND_CAUSES else None

    def _blame_cache(self, case: Case[AttentionSpec]) -> JobResult | None:
        """The first view of the cache that explains the output, where our history does not."""
        key, value = case.pick("key", "value")
        for view in self.cache.views:
            held = self._held(view)
            if torch.equal(held.key, key) and torch.equal(held.value, value):
                continue
            spec = dataclasses.replace(case.spec, cached_key=held.key, cached_value=held.value)
            suspect = dataclasses.replace(case, spec=spec)
            finding = suspect.judge()
            if finding.causes[:1] == ("kv_history",):
                return self._checked(suspect, _with_evidence(finding, view.evidence))
        return None

    def _checked(self, case: Case[AttentionSpec], finding: Finding) -> JobResult:
        if finding.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS):
            query, key = case.pick("query", "key")
            dtype = case.spec.dtype or finding.dtype
            unused = not_exercised(query, key, case.spec, dtype)
            if self.images is not None and case.spec.is_causal:
                unused += ("image_mask",)
            finding = dataclasses.replace(finding, not_exercised=unused)
        record = self._record(case.op, finding, self.request, self.history)
        return JobResult(record, case, self.parity)


def _severity(checked: JobResult) -> int:
    """A check that judged no row excuses and explains nothing, so it counts as the worst."""
    verdict = checked.record.finding.verdict
    return len(Verdict) if verdict == Verdict.UNCHECKED else verdict.severity


def _moved_back(rotation: RopeSpec, tokens: int) -> RopeSpec:
    positions = torch.tensor(rotation.positions) - tokens
    return dataclasses.replace(rotation, positions=as_positions("positions", positions))


def _shortened(view: CacheView, tokens: int) -> CacheView:
    return view._replace(held=KV(view.held.key[:-tokens], view.held.value[:-tokens]))


def _with_evidence(finding: Finding, evidence: tuple[str, ...]) -> Finding:
    return dataclasses.replace(finding, evidence=(*evidence, *finding.evidence))
