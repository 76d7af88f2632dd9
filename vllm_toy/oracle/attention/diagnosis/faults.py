"""A fault: the problem that a kernel may have solved instead of the right one."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, MaskFunction, Problem


class Fault(NamedTuple):
    cause: str
    condition: str  # Completes "Cause: ...".
    problem: Problem
    # A fault that coarse rounding can mimic in one row has to be seen in several. None if no
    # number of rows will do, because the fault was picked from very many.
    min_cells: int | None = 1
    # The more values were fitted to the output, the less it means that the fault matches.
    num_fitted: int = 0

    @property
    def is_simple(self) -> bool:
        return self.num_fitted <= 2


def with_bias(problem: Problem, bias: MaskFunction) -> Problem:
    """`problem` with `bias` added to its logits. Minus infinity hides a key."""

    def mask(cells: Cells, keys: Tensor) -> Tensor:
        return given_bias(problem, cells, keys) + bias(cells, keys).to(problem.device)

    return replace(problem, attn_mask=mask)


def given_bias(problem: Problem, cells: Cells, keys: Tensor) -> Tensor:
    """`attn_mask` in additive form, `[h or 1, r, c]` float64."""
    given = visibility.mask_of(problem, cells, keys)
    if given is None:
        shape = (1, len(cells.rows), len(keys))
        return torch.zeros(shape, dtype=torch.float64, device=problem.device)
    return given.double().log() if given.dtype == torch.bool else given.double()


def with_run_weighted(problem: Problem, first: int, end: int, weight: float) -> Problem:
    """`problem` in which the keys from `first` up to `end` count `weight` times."""

    def bias(cells: Cells, keys: Tensor) -> Tensor:
        weights = torch.ones(len(keys), dtype=torch.float64)
        weights[(keys >= first) & (keys < end)] = weight
        return weights.log()

    return with_bias(problem, bias)
