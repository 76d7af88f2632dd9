"""Cuts a failing `[N, H, D]` case down to one head and the rows that show the same failure."""

import itertools
from collections.abc import Iterator

import torch

from vllm_toy.oracle.finding import Finding, Numbering
from vllm_toy.trace.cases import ROPE_TENSORS, Case

_ROW_COUNTS = (1, 16, 64)
_KV_TENSORS = ("key", "value", "cached_key", "cached_value", "listed_key", "listed_value")


def _around(row: int, count: int, total: int) -> slice:
    start = max(0, min(row - count // 2, total - count))
    return slice(start, min(total, start + count))


def _attention_cuts(case: Case, first: Numbering, head: int, row: int) -> Iterator[Case]:
    tensors = case.tensors
    (num_rows, num_heads, _), num_kv_heads = tensors["query"].shape, tensors["key"].shape[1]
    kv_head = (
        int(tensors["kv_heads"][head])
        if "kv_heads" in tensors
        else head * num_kv_heads // num_heads
    )
    # A mix-up of heads can be named only with the other KV heads present.
    for kv, count in itertools.product((slice(kv_head, kv_head + 1), slice(0, None)), _ROW_COUNTS):
        rows, spec = _around(row, count, num_rows), dict(case.spec)
        cut = {name: tensors[name][rows, head : head + 1] for name in ("query", "output")}
        cut |= {name: tensors[name][:, kv] for name in _KV_TENSORS if name in tensors}
        cut |= {
            name: tensors[name][head : head + 1]
            for name in ("sinks", "alibi_slopes")
            if name in tensors
        }
        cut["kv_heads"] = torch.tensor([kv_head - kv.start])
        if "listed_positions" in tensors:
            cut["listed_positions"] = tensors["listed_positions"]
        if "seq_lens" in tensors:
            sequence = torch.repeat_interleave(tensors["seq_lens"].long())
            cut["attn_mask"] = sequence[rows, None] == sequence
        elif "attn_mask" in tensors:
            mask = tensors["attn_mask"].expand(num_heads, num_rows, len(tensors["key"]))
            cut["attn_mask"] = mask[head, rows]
        if "query_offset" in spec:
            spec["query_offset"] += rows.start
        numbering = Numbering(first.head + head, first.kv_head + kv.start, first.row + rows.start)
        yield Case("attention", cut, spec, numbering)


def _rope_cuts(case: Case, first: Numbering, head: int, row: int) -> Iterator[Case]:
    query, key = case.pick(*ROPE_TENSORS[:2])
    kv_head = head * key.shape[1] // query.shape[1]
    spans: list[tuple[slice, dict]] = []
    if "grids" in case.spec:
        grids = case.spec["grids"]
        ends = list(itertools.accumulate(rows * columns for rows, columns in grids))
        image = sum(end <= row for end in ends)
        spans.append(
            (slice(ends[image - 1] if image else 0, ends[image]), {"grids": [grids[image]]})
        )
    else:
        for count in _ROW_COUNTS:
            rows = _around(row, count, len(query))
            spans.append((rows, {"positions": case.spec["positions"][rows]}))
    for rows, changes in (*spans, (slice(0, None), {})):
        cut = {
            name: case.tensors[name][rows, h : h + 1]
            for name, h in zip(ROPE_TENSORS, (head, kv_head) * 2, strict=True)
        }
        cut |= {name: x for name, x in case.tensors.items() if name == "inv_freq"}
        numbering = Numbering(first.head + head, first.kv_head + kv_head, first.row + rows.start)
        yield Case("rope", cut, case.spec | changes, numbering)


def shrink(case: Case, finding: Finding) -> Case:
    """Return the smallest cut with the same verdict and cause, or failing that the case itself."""
    if finding.worst is None or case.numbering is None:
        return case
    first = case.numbering
    cuts = _rope_cuts if case.stage == "rope" else _attention_cuts
    for cut in cuts(case, first, finding.worst.head - first.head, finding.worst.row - first.row):
        again = cut.check()
        if (again.verdict, again.causes[:1]) == (finding.verdict, finding.causes[:1]):
            return cut
    return case
