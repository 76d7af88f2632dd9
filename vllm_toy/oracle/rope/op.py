"""RoPE as an op: judges and shrinks a stored case, and recomputes its errors for reports.

The cases of a model hold `[N, H, D]` tensors.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from vllm_toy.oracle.finding import Finding, Location, Numbering
from vllm_toy.oracle.op import Case, Op, Progress, runs_around
from vllm_toy.oracle.rope.check import examine
from vllm_toy.oracle.rope.comparison import RopeComparison, allow_constant_shift
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.spec import RopeSpec, as_positions

ROPE_TENSORS = ("query_before_rope", "key_before_rope", "query_after_rope", "key_after_rope")


class RopeOp(Op[RopeSpec]):
    name = "rope"
    spec_type = RopeSpec

    def judge(self, case: Case[RopeSpec], progress: Progress | None) -> Finding:
        query, key, rotated_query, rotated_key = case.pick(*ROPE_TENSORS)
        return examine(query, key, rotated_query, rotated_key, case.spec, case.numbering)

    def cuts(self, case: Case[RopeSpec], worst: Location) -> Iterator[Case[RopeSpec]]:
        query, key = case.pick("query_before_rope", "key_before_rope")
        kv_head = worst.head * key.shape[1] // query.shape[1]
        first = case.numbering or Numbering()
        for cut in _cuts_around(case.spec, worst.row):
            tensors = {}
            for name in ROPE_TENSORS:
                head = worst.head if name.startswith("query") else kv_head
                tensors[name] = case.tensors[name][cut.rows, head : head + 1]
            numbering = first.of_slice(worst.head, kv_head, cut.rows.start)
            yield Case(self, tensors, cut.spec, numbering)


ROPE = RopeOp()


class _RopeCut(NamedTuple):
    rows: slice
    spec: RopeSpec


def _cuts_around(spec: RopeSpec, row: int) -> Iterator[_RopeCut]:
    """Yield the image or the runs of positions that hold `row`, and last all rows."""
    start = 0
    for rows, columns in spec.grids or ():
        end = start + rows * columns
        if start <= row < end:
            yield _RopeCut(slice(start, end), dataclasses.replace(spec, grids=((rows, columns),)))
        start = end
    if spec.positions is not None:
        coordinates = spec.coordinates
        # The frequencies may depend on the length, which fewer rows would not tell.
        seq_len = None if spec.scaling is None else spec.length
        for run in runs_around(row, len(coordinates)):
            positions = as_positions("positions", coordinates[run].T)
            yield _RopeCut(run, dataclasses.replace(spec, positions=positions, seq_len=seq_len))
    yield _RopeCut(slice(0, None), spec)


def rope_tensors(tensors: Mapping[str, Tensor], rows: int) -> dict[str, Tensor]:
    """The tensors of a RoPE case, from the first `rows` of a captured attention call."""
    return {
        "query_before_rope": tensors["query_before_rope"][:rows],
        "key_before_rope": tensors["key_before_rope"][:rows],
        "query_after_rope": tensors["query"][:rows],
        "key_after_rope": tensors["key"][:rows],
    }


def ratios_by_head(case: Case[RopeSpec]) -> Tensor:
    """Recompute each row's error over its budget, `[query heads, rows]`."""
    tensors = case.pick(*ROPE_TENSORS)
    num_rows, _, head_size = tensors[0].shape[-3:]
    rotation = rotation_of(case.spec, num_rows, head_size)
    comparison = RopeComparison.of(tensors, rotation, case.spec.dtype)
    return allow_constant_shift(comparison).ratio_by_head.amax(dim=0)
