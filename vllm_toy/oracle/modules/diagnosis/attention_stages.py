"""Whether a wrong attention part goes wrong before its kernel, in it, or after it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation, Finding, Numbering, Verdict
from vllm_toy.oracle.modules.case import inner_in
from vllm_toy.oracle.modules.diagnosis.attention_faults import only_call, visible_in
from vllm_toy.oracle.modules.diagnosis.isolated import Isolated
from vllm_toy.oracle.modules.judge import PARTS
from vllm_toy.oracle.modules.kernel import judge_kernel, kernel_case
from vllm_toy.oracle.modules.replay import scale_of
from vllm_toy.oracle.rope.check import check_rope
from vllm_toy.reference.checkpoint import rope_parameters_of
from vllm_toy.reference.layout import AttentionTensor, last_name
from vllm_toy.reference.noise import least_noise
from vllm_toy.reference.run import Attended

_MEDIAN_LIMIT = 2.2  # In multiples of the noise.
_NOISY_CALLS = 2


@dataclass(frozen=True)
class Rank:
    """One rank's Q, K, V and kernel output, and the reference's. Each is `[rows, heads, D]`."""

    number: int
    numbering: Numbering
    got: Mapping[AttentionTensor, Tensor]
    expected: Mapping[AttentionTensor, Tensor]
    noise: Mapping[AttentionTensor, Tensor]  # [rows]
    query_gain: float  # By which the device's queries are meant to differ.

    def ratio(self, slot: AttentionTensor) -> Tensor:
        error = (self.got[slot].float() - self.expected[slot]).flatten(1).norm(dim=1)
        return (error / self.noise[slot].clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)

    def is_off(self, slot: AttentionTensor, rows: Tensor) -> bool:
        """Whether most of these rows are off, or any key or value that they may read is far off."""
        ratio = self.ratio(slot)
        is_history = slot in (AttentionTensor.KEY, AttentionTensor.VALUE)
        is_far = is_history and ratio.max() > 2 * PARTS.row
        return bool(is_far or ratio[rows].median() > _MEDIAN_LIMIT)

    def keeps_lengths(self, slot: AttentionTensor) -> bool:
        """Whether each head keeps its length, as under a rotation by wrong angles."""
        moved = self.got[slot].float().norm(dim=2) - self.expected[slot].norm(dim=2)
        return bool((moved.norm(dim=1) <= self.noise[slot]).all())


def ranks_of(part: Isolated, call: Attended) -> Iterator[Rank]:
    """Yield each rank's heads, up to the first whose tensors do not fit the reference's."""
    inner = inner_in(part.failure.tensors)
    exact = _by_slot(call)
    if not exact.keys() <= inner.keys():
        return
    noisy = [only_call(part, seed=seed) for seed in range(_NOISY_CALLS)]
    disturbed = [_by_slot(x) for x in noisy if x is not None]
    rounding = part.failure.reference.roundings.of_ops
    world_size = len(inner[AttentionTensor.QUERY])
    for number in range(world_size):
        got = _held_by(number, inner, exact)
        if got is None:
            return
        heads = {
            slot: _heads_of(number, world_size, held=got[slot].shape[1], total=x.shape[1])
            for slot, x in exact.items()
        }
        expected = {slot: x[:, heads[slot]] for slot, x in exact.items()}
        if any(got[slot].shape != x.shape for slot, x in expected.items()):
            return
        noise = {
            slot: _noise(x, [run[slot][:, heads[slot]] for run in disturbed], rounding)
            for slot, x in expected.items()
        }
        gain = _query_gain(call, got[AttentionTensor.QUERY], expected[AttentionTensor.QUERY])
        expected[AttentionTensor.QUERY] = gain * expected[AttentionTensor.QUERY]
        noise[AttentionTensor.QUERY] = gain * noise[AttentionTensor.QUERY]
        numbering = Numbering(heads[AttentionTensor.QUERY].start, heads[AttentionTensor.KEY].start)
        yield Rank(number, numbering, got, expected, noise, gain)


def _by_slot(call: Attended) -> dict[AttentionTensor, Tensor]:
    """Each `[rows, heads, D]`."""
    return {
        AttentionTensor.QUERY: call.query.transpose(1, 2).flatten(0, 1),
        AttentionTensor.KEY: call.key.transpose(1, 2).flatten(0, 1),
        AttentionTensor.VALUE: call.value.transpose(1, 2).flatten(0, 1),
        AttentionTensor.ATTENDED: call.output.flatten(0, 1),
    }


def _held_by(
    rank: int, inner: Mapping[AttentionTensor, Tensor], exact: Mapping[AttentionTensor, Tensor]
) -> dict[AttentionTensor, Tensor] | None:
    """Cut one rank's `[rows, heads, D]` out of `[ranks, rows, width]`, if the shapes allow it."""
    num_rows, _, head_size = exact[AttentionTensor.QUERY].shape
    world_size = len(inner[AttentionTensor.QUERY])
    held = {}
    for slot, x in inner.items():
        size = exact[slot].shape[2] if slot in exact else head_size
        if x.shape[:2] != (world_size, num_rows) or x.shape[2] % size:
            return None
        held[slot] = x[rank].view(num_rows, -1, size)
    return held


def _noise(expected: Tensor, disturbed: list[Tensor], rounding: float) -> Tensor:
    """Return each row's noise, from tensors of `[rows, heads, D]`."""
    moved = torch.stack([x - expected for x in disturbed])
    spread = moved.square().sum(dim=(2, 3)).mean(dim=0).sqrt()
    return spread.maximum(least_noise(rounding, expected.flatten(1).norm(dim=1)))


def _heads_of(rank: int, world_size: int, held: int, total: int) -> slice:
    """Return a rank's heads. Ranks share them where there are too few, and may all hold a tower."""
    first = 0 if held >= total else rank * total // world_size
    return slice(first, first + held)


def _query_gain(call: Attended, got: Tensor, expected: Tensor) -> float:
    """Where transformers scales the queries, an engine may leave that to its kernel."""
    unscaled = got.shape[2] ** 0.5
    is_larger = got.float().norm() > unscaled**0.5 * expected.norm()
    return unscaled if scale_of(call) == 1 and is_larger else 1.0


_WORDS = {
    AttentionTensor.QUERY: "queries",
    AttentionTensor.KEY: "keys",
    AttentionTensor.VALUE: "values",
}


class Stage(NamedTuple):
    words: str  # One or two sentences on where the fault is.
    explanations: Sequence[Explanation] = ()  # The attention oracle's, or the RoPE oracle's.
    ranks: tuple[int, ...] = ()
    is_in_kernel: bool = False
    may_be_rope: bool = False


def locate(part: Isolated, call: Attended) -> Stage | None:
    """Return the wrong stage, if the case holds the kernel's tensors in the right shapes."""
    ranks = list(ranks_of(part, call))
    if len(ranks) != part.failure.spec.world_size:
        return None
    rows = part.picked
    by_rank = [_stage_of(part, call, rank, rows) for rank in ranks]
    stages = [stage for stage in by_rank if stage is not None]
    if not stages:
        if any(rank.is_off(AttentionTensor.ATTENDED, rows) for rank in ranks):
            return None
        return Stage("The fault is after the attention kernel, whose output is right.")
    if len(stages) == len(ranks):
        return stages[0]._replace(ranks=())
    return stages[0]._replace(ranks=tuple(rank for stage in stages for rank in stage.ranks))


def _stage_of(part: Isolated, call: Attended, rank: Rank, rows: Tensor) -> Stage | None:
    ranks = (rank.number,)
    off = [slot for slot in _WORDS if rank.is_off(slot, rows)]
    if not off:
        finding = _judge_kernel(part, call, rank, rows)
        if finding.verdict not in (Verdict.BUG, Verdict.PRECISION_LOSS):
            return None
        words = "The fault is in the attention kernel or its cache: Q, K and V are right."
        return _with_finding(Stage(words, ranks=ranks, is_in_kernel=True), finding)

    what = " and ".join(_WORDS[slot] for slot in off)
    before = f"The fault is before the attention kernel: the {what} are wrong"
    rotation = None if AttentionTensor.VALUE in off else _judge_rope(part, rank)
    if rotation is not None and rotation.verdict in (Verdict.BUG, Verdict.PRECISION_LOSS):
        stage = Stage(f"{before}, because RoPE is.", ranks=ranks, may_be_rope=True)
        return _with_finding(stage, rotation)
    if rotation is not None:
        return Stage(f"{before}, though RoPE is right.", ranks=ranks)
    if AttentionTensor.VALUE not in off and all(rank.keeps_lengths(slot) for slot in off):
        words = f"{before}, but of the right length, which points to RoPE."
        return Stage(words, ranks=ranks, may_be_rope=True)
    return Stage(f"{before}.", ranks=ranks, may_be_rope=AttentionTensor.VALUE not in off)


def _with_finding(stage: Stage, finding: Finding) -> Stage:
    """An oracle gives one sentence for each cause, and then says where."""
    explanations = map(Explanation, finding.causes, finding.evidence)
    notes = finding.evidence[len(finding.causes) :]
    return stage._replace(
        words=" ".join([stage.words, *notes]),
        explanations=[x for x in explanations if x != NO_KNOWN_FAULT],
    )


def _judge_kernel(part: Isolated, call: Attended, rank: Rank, rows: Tensor) -> Finding:
    formats = part.failure.spec.formats
    batch, _, length, _ = call.query.shape
    softcap = call.options.get("softcap")
    sinks = call.options.get("s_aux")
    first = rank.numbering.head
    heads = slice(first, first + rank.got[AttentionTensor.QUERY].shape[1])
    spec = replace(
        _masking(call),
        layout="BLHD",
        scale=scale_of(call) / rank.query_gain,
        softcap=float(softcap) if isinstance(softcap, int | float) else None,
        sinks=sinks.detach()[heads] if isinstance(sinks, Tensor) else None,
        rows=(rows % length).unique(),
    )
    if not part.is_in_decoder:
        formats = replace(formats, kv_cache=None)
    dtype = getattr(torch, formats.dtype)
    tensors = {slot: x.to(dtype).unflatten(0, (batch, length)) for slot, x in rank.got.items()}
    return judge_kernel(kernel_case(tensors, spec, formats, rank.numbering))


def _masking(call: Attended) -> AttentionSpec:
    """Describe the mask by name where it has one, since the oracle's causes use those names."""
    visible = visible_in(call)
    if visible is None or visible.all():
        return AttentionSpec()
    if visible.shape[:2] == (1, 1) and visible.shape[2] == visible.shape[3]:
        square = visible[0, 0]
        window = int(square[-1].sum())
        if torch.equal(square, torch.ones_like(square).tril().triu(1 - window)):
            stated = call.options.get("sliding_window")
            hides_none = window == len(square)
            if hides_none and not (isinstance(stated, int) and stated >= window):
                return AttentionSpec(is_causal=True, query_offset=0)
            reach = stated if hides_none and isinstance(stated, int) else window
            return AttentionSpec(is_causal=True, query_offset=0, window=reach)
        starts = square.byte().argmax(dim=1)
        if torch.equal(square, starts[:, None] == starts):
            return AttentionSpec(seq_lens=starts.unique_consecutive(return_counts=True)[1])
    return AttentionSpec(attn_mask=visible[:, :1])


def _judge_rope(part: Isolated, rank: Rank) -> Finding | None:
    """Check RoPE, unless it was not tapped or the configuration does not say what it should do."""
    slots = (
        AttentionTensor.UNROTATED_QUERY,
        AttentionTensor.UNROTATED_KEY,
        AttentionTensor.ROTATED_QUERY,
        AttentionTensor.ROTATED_KEY,
    )
    failure = part.failure
    config = failure.reference.model.config
    rope = rope_parameters_of(config.get_text_config())
    if not part.is_in_decoder or not set(slots) <= rank.got.keys() or "mrope_section" in rope:
        return None
    dtype = getattr(torch, failure.spec.formats.dtype)
    query, key, rotated_query, rotated_key = (rank.got[slot].to(dtype) for slot in slots)
    try:
        return check_rope(
            query,
            key,
            rotated_query,
            rotated_key,
            positions=torch.arange(len(query)),
            config=config,
            layer=int(last_name(failure.spec.layers[0])),
            numbering=rank.numbering,
        )
    except InputError:
        return None
