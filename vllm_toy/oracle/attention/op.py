"""Attention as an op: judges and shrinks a stored case, and recomputes a head of it for reports.

The cases of a model hold `[N, H, D]` tensors.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import AttentionCall, build_call
from vllm_toy.oracle.attention.check import examine
from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.exact import exact_weights
from vllm_toy.oracle.attention.measurement import arithmetic_of
from vllm_toy.oracle.attention.problem import Cells, Tensors
from vllm_toy.oracle.attention.spec import END, RAGGED_KEYWORDS, AttentionSpec
from vllm_toy.oracle.finding import Finding, Location, Numbering
from vllm_toy.oracle.op import Case, Op, Progress, runs_around
from vllm_toy.oracle.registry import OPS

ATTENTION_TENSORS = ("query", "key", "value", "output")
# A reader of format 1 would take these tensors for extras, and judge without them.
_SINCE_FORMAT_2 = (*RAGGED_KEYWORDS, "k_scale", "v_scale", "lse")


class AttentionOp(Op[AttentionSpec]):
    name = "attention"
    spec_type = AttentionSpec

    def judge(self, case: Case[AttentionSpec], progress: Progress | None) -> Finding:
        return examine(Tensors(*case.pick(*ATTENTION_TENSORS)), case.spec, case.numbering, progress)

    def cuts(self, case: Case[AttentionSpec], worst: Location) -> Iterator[Case[AttentionSpec]]:
        if case.spec.is_ragged or case.spec.lse is not None:
            return
        kv_head = _kv_head(case, worst.head)
        # A mix-up of heads can be named only with the other KV heads present.
        for kv_heads in (slice(kv_head, kv_head + 1), slice(0, None)):
            for rows in runs_around(worst.row, len(case.tensors["query"])):
                yield _cut(case, worst.head, kv_heads, rows)

    def case_format(self, spec: AttentionSpec) -> int:
        is_newer = any(getattr(spec, name) is not None for name in _SINCE_FORMAT_2)
        return 2 if is_newer else 1

    def parity_tensors(self, case: Case[AttentionSpec], rows: Sequence[int]) -> dict[str, Tensor]:
        query, key, value, output = case.pick(*ATTENTION_TENSORS)
        positions = [_first_position(case) + row for row in rows]
        # One K and V per query head, so that any split into ranks compares with any other.
        group = query.shape[1] // key.shape[1]
        return {
            "query": query[list(rows)],
            "key": key[positions].repeat_interleave(group, dim=1),
            "value": value[positions].repeat_interleave(group, dim=1),
            "output": output[list(rows)],
        }


ATTENTION = AttentionOp()


def _first_position(case: Case[AttentionSpec]) -> int:
    offset = case.spec.query_offset
    if offset == END:
        query, key = case.pick("query", "key")
        return len(key) - len(query)
    return offset or 0


def _kv_head(case: Case[AttentionSpec], head: int) -> int:
    if case.spec.kv_heads is not None:
        return int(case.spec.kv_heads[head])
    query, key = case.pick("query", "key")
    return head * key.shape[1] // query.shape[1]


def _mask_of(case: Case[AttentionSpec], head: int, rows: slice) -> Tensor | None:
    """A cut's mask, `[rows, keys]`. `seq_lens` becomes a mask, since the cut lacks most rows."""
    spec = case.spec
    if spec.seq_lens is not None:
        sequence = torch.repeat_interleave(spec.seq_lens.long())
        return sequence[rows, None] == sequence
    if spec.attn_mask is not None:
        query, key = case.pick("query", "key")
        return spec.attn_mask.expand(query.shape[1], len(query), len(key))[head, rows]
    return None


def _cut(case: Case[AttentionSpec], head: int, kv_heads: slice, rows: slice) -> Case[AttentionSpec]:
    """The case reduced to one query head, some KV heads and some rows."""

    def of_head(x: Tensor | None) -> Tensor | None:
        return None if x is None else x[head : head + 1]

    def of_kv_heads(x: Tensor | None) -> Tensor | None:
        return None if x is None else x[:, kv_heads]

    def scale_of_kv_heads(x: Tensor | None) -> Tensor | None:
        return x if x is None or x.numel() == 1 else x.flatten()[kv_heads]

    query, key, value, output = case.pick(*ATTENTION_TENSORS)
    tensors = {
        "query": query[rows, head : head + 1],
        "key": key[:, kv_heads],
        "value": value[:, kv_heads],
        "output": output[rows, head : head + 1],
    }
    whole = case.spec
    spec = dataclasses.replace(
        whole,
        attn_mask=_mask_of(case, head, rows),
        seq_lens=None,
        rows=None,
        query_offset=None if whole.query_offset is None else _first_position(case) + rows.start,
        kv_heads=torch.tensor([_kv_head(case, head) - kv_heads.start]),
        sinks=of_head(whole.sinks),
        alibi_slopes=of_head(whole.alibi_slopes),
        k_scale=scale_of_kv_heads(whole.k_scale),
        v_scale=scale_of_kv_heads(whole.v_scale),
        cached_key=of_kv_heads(whole.cached_key),
        cached_value=of_kv_heads(whole.cached_value),
        listed_key=of_kv_heads(whole.listed_key),
        listed_value=of_kv_heads(whole.listed_value),
    )
    numbering = (case.numbering or Numbering()).of_slice(head, kv_heads.start, rows.start)
    return Case(case.op, tensors, spec, numbering)


class RowRatios(NamedTuple):
    """The errors of one head's checked rows."""

    positions: Tensor  # [r]: of the rows that were checked
    ratios: Tensor  # [r]: each one's error over its budget
    unexcused: Tensor  # [r]: the same, with no allowance for errors that add up


def _call(case: Case) -> AttentionCall:
    if case.op is not ATTENTION:
        label = OPS[case.op.name].label
        raise InputError(
            f"this is a {label} check; the attention check of the same call follows it"
        )
    query, key, value = case.pick("query", "key", "value")
    return build_call(query, key, value, case.spec, case.numbering)


def _local_head(call: AttentionCall, head: int) -> int:
    """The index in the call of the head with this global number."""
    first = call.problem.numbering.head
    last = first + call.problem.num_heads - 1
    if not first <= head <= last:
        raise InputError(f"this check holds heads {first} to {last}, not {head}")
    return head - first


def head_kv(case: Case, head: int) -> tuple[Tensor, Tensor]:
    """The keys and values that a query head reads, each `[keys, D]`."""
    call = _call(case)
    kv_head = int(call.problem.kv_heads[_local_head(call, head)])
    return call.problem.key[0, kv_head], call.problem.value[0, kv_head]


def attention_weights(case: Case, head: int, rows: object = None) -> Tensor:
    """One head's exact weights, `[rows, keys]`, for all stored rows or for these positions."""
    call = _call(case)
    problem = call.problem
    heads = torch.tensor([_local_head(call, head)])
    first = problem.numbering.row
    if rows is None:
        wanted = torch.arange(problem.num_rows)
    else:
        wanted = torch.as_tensor(rows).flatten() - first
    if (wanted < 0).any() or (wanted >= problem.num_rows).any():
        raise InputError(f"this check holds rows {first} to {first + problem.num_rows - 1}")
    ascending, order = wanted.unique(return_inverse=True)
    return exact_weights(problem, Cells(0, heads, ascending))[0, order]


def row_ratios(case: Case, head: int) -> RowRatios:
    """Recompute the error over the budget for each checked row of one head."""
    call = _call(case)
    output = call.read_output(case.tensors["output"])
    cells = Cells(0, torch.tensor([_local_head(call, head)]), call.rows_to_check())
    comparison = CellComparison(call.problem, cells, cells.of(output), arithmetic_of(call, output))
    unexcused = comparison.error / comparison.tight
    ratio = unexcused
    # As in a check, errors that add up are excused before a row counts as outside its budget.
    if (ratio > 1).any():
        ratio = comparison.error / comparison.tight_with_emulation
    if (ratio > 1).any() and call.spec.coarse_by_design:
        ratio = ratio.where(ratio <= 1, comparison.coarse_ratio)
    positions = cells.rows + call.problem.numbering.row
    return RowRatios(
        positions, ratio.nan_to_num(0, torch.inf)[0], unexcused.nan_to_num(0, torch.inf)[0]
    )
