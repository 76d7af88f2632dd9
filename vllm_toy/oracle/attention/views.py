"""What can be recomputed from a stored attention case, one head at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import AttentionCall, build_call
from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.exact.intermediates import exact_weights
from vllm_toy.oracle.attention.measurement import arithmetic_of
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.registry import OPS


class RowRatios(NamedTuple):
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
    """Where in the call the head with this global number is."""
    first = call.problem.numbering.head
    last = first + call.problem.num_heads - 1
    if not first <= head <= last:
        raise InputError(f"this check holds heads {first} to {last}, not {head}")
    return head - first


def head_kv(case: Case, head: int) -> tuple[Tensor, Tensor]:
    """K and V, each `[keys, D]`."""
    call = _call(case)
    kv_head = int(call.problem.kv_heads[_local_head(call, head)])
    return call.problem.key[0, kv_head], call.problem.value[0, kv_head]


def attention_weights(case: Case, head: int, rows: object = None) -> Tensor:
    """`[rows, keys]` in float64, for all stored rows or for these positions."""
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
