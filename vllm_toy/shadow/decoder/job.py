"""How the checker turns the copies from one decoder call into findings."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.requests import RejectedDrafts
from vllm_toy.oracle.attention.layer_options import AttentionOptions
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import NO_LIMIT, AttentionSpec, Sides
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.precision import working_precision
from vllm_toy.oracle.rope.check import closest_spec
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec, as_positions
from vllm_toy.oracle.wording import spans
from vllm_toy.shadow.checker import JobResult, LayerJob
from vllm_toy.shadow.decoder.cache import (
    CacheEvidence,
    CacheView,
    QuantisedCache,
    SlotMapping,
    certain_bug,
)
from vllm_toy.shadow.decoder.expected import OptionsMismatch
from vllm_toy.trace.schema import RowKey

# The causes of a check that found nothing wrong with the kernel.
SOUND_CAUSES = ((), ("kv_quantised",))
# In units of roundoff: a change of the weights that is larger than a row's budget.
_VISIBLE_CHANGE = 4.0


@dataclass(kw_only=True)
class DroppedJob(LayerJob):
    """Reports tokens that were scheduled and reached no call of attention."""

    request: str
    positions: range

    def run(self) -> Iterator[JobResult]:
        heads = range(self.numbering.head, self.numbering.head + self.layer.num_heads)
        evidence = (
            f"The scheduler gave the step this request's positions {spans(self.positions)}, "
            "and no call of attention held them."
        )
        finding = certain_bug(("tokens_dropped",), evidence, heads, self.positions.start)
        yield JobResult(self._record(ATTENTION, finding, self.request), None)


@dataclass(kw_only=True)
class DecoderJob(LayerJob):
    """The checks of one request's rows in one call of a decoder layer."""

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
    slot_mapping: SlotMapping | None = None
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
        cut = _check_image_is_whole(
            self.images or (), self._positions, len(received.key), self._heads
        )
        for finding in (misplaced, self._check_range(received), cut):
            if finding is not None:
                yield JobResult(self._record(ATTENTION, finding, self.request), None)
        yield attention

    def _move_back(self, rejected: int) -> None:
        """Correct the positions: the call's tokens replaced the last `rejected` before them."""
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
        self.slot_mapping = None
        self.cache = CacheEvidence(views=[_shortened(view, rejected) for view in self.cache.views])

    def _check_rope(self) -> JobResult:
        tensors = {name: self.tensors[name] for name in ROPE_TENSORS}
        case = Case(ROPE, tensors, closest_spec(list(tensors.values()), self.rope), self.numbering)
        return JobResult(self._record(ROPE, case.judge(), self.request), case)

    def _check_slots(self, is_cache_blamed: bool) -> Finding | None:
        finding = self.slot_mapping.check(self._heads) if self.slot_mapping else None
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
        """Judge the output against our history. If it fails, see whether the cache explains it."""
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
        spec = _with_image_mask(self.spec, self.images or (), self._positions, len(received.key))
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
        """Try again with the new K and V unquantised, and return the result if it is sound.

        A prefill kernel may take them from its arguments, and not from the cache.
        """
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
    """Rank a result. One that judged no row excuses and explains nothing, so it is the worst."""
    verdict = checked.record.finding.verdict
    return len(Verdict) if verdict == Verdict.UNCHECKED else verdict.severity


def _moved_back(rotation: RopeSpec, tokens: int) -> RopeSpec:
    positions = torch.tensor(rotation.positions) - tokens
    return dataclasses.replace(rotation, positions=as_positions("positions", positions))


def _shortened(view: CacheView, tokens: int) -> CacheView:
    return view._replace(held=KV(view.held.key[:-tokens], view.held.value[:-tokens]))


def _with_evidence(finding: Finding, evidence: tuple[str, ...]) -> Finding:
    return dataclasses.replace(finding, evidence=(*evidence, *finding.evidence))


def _looking_ahead(images: Sequence[range], rows: range) -> list[range]:
    """The images in which one of the positions `rows` sees a later one."""
    return [run for run in images if max(run.start, rows.start) < min(run.stop - 1, rows.stop)]


def _with_image_mask(
    causal: AttentionSpec, images: Sequence[range], rows: range, num_keys: int
) -> AttentionSpec:
    """Let each row see to the end of its image. A window still hides earlier keys, as in Gemma."""
    ahead = _looking_ahead(images, rows)
    if not ahead:
        return causal
    positions = torch.arange(rows.start, rows.stop)
    reach = positions
    for run in ahead:
        reach = reach.masked_fill((positions >= run.start) & (positions < run.stop), run.stop - 1)
    mask = torch.arange(num_keys) <= reach[:, None]
    window = Sides(causal.window - 1, NO_LIMIT) if isinstance(causal.window, int) else None
    return dataclasses.replace(causal, is_causal=False, attn_mask=mask, window=window)


def _check_image_is_whole(
    images: Sequence[range], rows: range, num_keys: int, heads: range
) -> Finding | None:
    """Find a bug if the step ends inside an image, since no kernel can then see all of it."""
    cut = next((run for run in _looking_ahead(images, rows) if run.stop > num_keys), None)
    if cut is None:
        return None
    evidence = (
        f"The tokens of the image at positions {spans(cut)} should all see each other, and the "
        f"step ends at position {num_keys - 1}. --disable-chunked-mm-input keeps an image whole."
    )
    return certain_bug(("wrong_keys",), evidence, heads, max(cut.start, rows.start))


def not_exercised(query: Tensor, key: Tensor, spec: AttentionSpec, dtype: str) -> tuple[str, ...]:
    """Which of the layer's window and softcap made no difference to these rows.

    `query`, `[L, H, D]`, stands at the spec's offset in `key`, `[S, kv_heads, D]`.
    """
    assert isinstance(spec.query_offset, int)
    positions = spec.query_offset + torch.arange(len(query))
    unused = []
    window = spec.band.window
    if window is not None and positions[-1] < window:
        unused.append("window")
    if spec.softcap is not None:
        roundoff = working_precision(dtype, ()).roundoff
        if _change_by_softcap(query, key, positions, spec) <= _VISIBLE_CHANGE * roundoff:
            unused.append("softcap")
    return tuple(unused)


def _change_by_softcap(query: Tensor, key: Tensor, positions: Tensor, spec: AttentionSpec) -> float:
    """The largest relative change of a row's weights. A bias or a sink is left out."""
    assert spec.kv_heads is not None
    assert spec.scale is not None
    assert spec.softcap is not None
    distance = positions[:, None] - torch.arange(len(key))
    is_ahead = distance < 0 if spec.attn_mask is None else ~spec.attn_mask
    hidden = is_ahead | (distance >= (spec.band.window or len(key)))
    largest = 0.0
    for kv_head in spec.kv_heads.unique():
        heads = query[:, spec.kv_heads == kv_head].transpose(0, 1).float()
        logits = heads @ key[:, kv_head].float().T * spec.scale
        capped = (logits / spec.softcap).tanh() * spec.softcap
        right = capped.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        change = logits.masked_fill_(hidden, -torch.inf).softmax(dim=-1) - right
        largest = max(largest, float((change.norm(dim=-1) / right.norm(dim=-1)).max()))
    return largest
