"""What can be recomputed from a stored case."""

from typing import Any

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.check import arithmetic_of
from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.exact.intermediates import weights
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.spec import KEYWORDS, chosen_rows, parse_call
from vllm_toy.trace.cases import Case


def _locate(case: Case, head: int) -> tuple[Problem, int]:
    """The case's problem, and where in it the head with this global number is."""
    if case.stage != "attention":
        raise InputError("this is a RoPE check; the attention check of the same call follows it")
    spec = {name: x for name, x in case.keywords().items() if name in KEYWORDS}
    query, key, value = case.pick("query", "key", "value")
    problem = parse_call(query, key, value, spec, case.numbering).problem
    first = problem.numbering.head
    if not first <= head < first + problem.num_heads:
        raise InputError(
            f"this check holds heads {first} to {first + problem.num_heads - 1}, not {head}"
        )
    return problem, head - first


def head_kv(case: Case, head: int) -> tuple[Tensor, Tensor]:
    problem, local = _locate(case, head)
    kv_head = int(problem.kv_heads[local])
    return problem.key[0, kv_head], problem.value[0, kv_head]


def attention_weights(case: Case, head: int, rows: Any = None) -> Tensor:
    problem, local = _locate(case, head)
    first, count = problem.numbering.row, problem.num_rows
    wanted = torch.arange(count) if rows is None else torch.as_tensor(rows).flatten() - first
    if ((wanted < 0) | (wanted >= count)).any():
        raise InputError(f"this check holds rows {first} to {first + count - 1}")
    ascending, order = wanted.unique(return_inverse=True)
    return weights(problem, Cells(0, torch.tensor([local]), ascending))[0, order]


def row_ratios(case: Case, head: int) -> tuple[Tensor, Tensor]:
    """The positions of the rows that were checked, and each one's error over its budget."""
    problem, local = _locate(case, head)
    output = case.tensors["output"].transpose(0, 1)[None]
    rows = chosen_rows(problem, case.tensors.get("rows"), None)
    cells = Cells(0, torch.tensor([local]), rows)
    dtype = case.spec.get("cache_dtype") or case.spec.get("dtype")
    comparison = Comparison(problem, cells, cells.of(output), arithmetic_of(problem, output, dtype))
    ratio = comparison.error / comparison.tight
    # As in a check, errors that add up are excused before a row counts as outside its budget.
    if (ratio > 1).any():
        ratio = comparison.error / comparison.tight_with_emulation
    if (ratio > 1).any() and case.spec.get("coarse_by_design"):
        ratio = ratio.where(ratio <= 1, comparison.coarse_ratio)
    return rows + problem.numbering.row, ratio.nan_to_num(0, torch.inf)[0]
