"""Whether a wrong attention part goes wrong before its kernel, in it, or after it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.check import examine
from vllm_toy.oracle.attention.problem import Tensors
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation, Finding, Verdict
from vllm_toy.oracle.modules.diagnosis.attention_faults import scale_of, visible_in
from vllm_toy.oracle.modules.diagnosis.attention_ranks import Rank, ranks_of
from vllm_toy.oracle.modules.diagnosis.isolated import Isolated
from vllm_toy.oracle.rope.check import check_rope
from vllm_toy.reference.checkpoint import rope_parameters_of
from vllm_toy.reference.layout import AttentionTensor, last_name
from vllm_toy.reference.run import Attended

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
    """None unless the case holds the kernel's tensors, in the shapes of the reference's."""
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
        dtype="tf32" if formats.uses_tf32 else None,
        cache_dtype=formats.kv_cache if part.is_in_decoder else None,
        coarse_by_design=formats.rounds_logits,
    )
    dtype = getattr(torch, formats.dtype)
    slots = (
        AttentionTensor.QUERY,
        AttentionTensor.KEY,
        AttentionTensor.VALUE,
        AttentionTensor.ATTENDED,
    )
    tensors = Tensors(*(rank.got[x].to(dtype).unflatten(0, (batch, length)) for x in slots))
    finding = examine(tensors, spec, rank.numbering)
    is_declared = finding.causes == ("kv_quantised",)
    return Finding(Verdict.ROUNDING) if is_declared else finding


def _masking(call: Attended) -> AttentionSpec:
    """By name where the mask has one, since the oracle's causes are named after these."""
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
    """None if it was not tapped, or the configuration does not say what it should do."""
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
