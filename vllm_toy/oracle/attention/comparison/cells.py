"""Compares some cells of a kernel's output with the exact result and with both budgets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact import Chunk, chunks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding import emulation
from vllm_toy.oracle.attention.rounding.budgets import (
    Arithmetic,
    CoarseTerms,
    coarse_terms,
    tight_budget,
)
from vllm_toy.oracle.precision import Precision


def distance(a: Tensor, b: Tensor) -> Tensor:
    """The norm of each row's difference; infinite where a value is not finite."""
    return vector_norm(a - b, dim=-1).nan_to_num_(torch.inf, torch.inf)


def best_gain(output: Tensor, expected: Tensor) -> Tensor:
    """The factor that brings each row of `expected` closest to `output`."""
    return (output * expected).sum(-1) / expected.square().sum(-1)


def error_after_gain(output: Tensor, expected: Tensor, log_gain: Tensor) -> Tensor:
    """The error that remains once each row is rescaled by up to `exp(log_gain)`."""
    limit = log_gain.clamp(max=30).exp()
    gain = best_gain(output, expected).nan_to_num_(1).clamp(1 / limit, limit)
    error = vector_norm(output - gain[..., None] * expected, dim=-1) / gain.clamp(min=1)
    return error.nan_to_num_(torch.inf, torch.inf)


def squared_error(error: Tensor, budget: Tensor) -> float:
    """The sum of squared errors, each in units of its budget."""
    return float((error / budget).nan_to_num_(0).clamp_(max=1e9).square().sum())


class _Expectation(NamedTuple):
    output: Tensor  # [h, r, Dv]
    tight: Tensor  # [h, r], like the rest
    checkable: Tensor
    log_sum: Tensor
    num_visible: Tensor


@dataclass(frozen=True)
class CellComparison:
    """A kernel's output in some cells, beside the exact result and the budgets.

    Each property is `[h, r]` unless it says otherwise, and is computed on first use.
    """

    problem: Problem
    cells: Cells
    output: Tensor  # [h, r, Dv] float64
    arithmetic: Arithmetic

    def against(self, problem: Problem) -> "CellComparison":
        """Compare the same output with the exact result of another problem."""
        return replace(self, problem=problem)

    def at_rows(self, places: Tensor) -> "CellComparison":
        """The comparison of fewer rows, given by their ascending places in `cells.rows`."""
        cells = self.cells._replace(rows=self.cells.rows[places.cpu()])
        return replace(self, cells=cells, output=self.output[:, places])

    def chunk_at(self, head: int, row: int) -> Chunk:
        """The formula's operands for one cell, given by its places in `cells`."""
        cells = self.cells
        cell = Cells(cells.batch, cells.heads[head : head + 1], cells.rows[row : row + 1])
        return next(chunks(self.problem, cell))

    @property
    def precision(self) -> Precision:
        return self.arithmetic.precision

    @cached_property
    def _expectation(self) -> _Expectation:
        problem = self.problem
        whole = _Expectation(
            output=problem.empty(self.cells, problem.value_size),
            tight=problem.empty(self.cells),
            checkable=problem.empty(self.cells, dtype=torch.bool),
            log_sum=problem.empty(self.cells),
            num_visible=problem.empty(self.cells, dtype=torch.long),
        )
        for chunk in chunks(problem, self.cells):
            exact = chunk.softmax()
            whole.output[chunk.place] = exact.output
            whole.tight[chunk.place] = tight_budget(chunk, exact, self.arithmetic).allowed
            whole.checkable[chunk.place] = chunk.checkable
            whole.log_sum[chunk.place] = exact.log_sum
            whole.num_visible[chunk.place] = chunk.num_visible
        return whole

    @property
    def expected(self) -> Tensor:
        """The exact output, `[h, r, Dv]`."""
        return self._expectation.output

    @property
    def tight(self) -> Tensor:
        return self._expectation.tight

    @property
    def checkable(self) -> Tensor:
        return self._expectation.checkable

    @property
    def log_sum(self) -> Tensor:
        return self._expectation.log_sum

    @property
    def num_visible(self) -> Tensor:
        return self._expectation.num_visible

    @cached_property
    def error(self) -> Tensor:
        return distance(self.output, self.expected).where(self.checkable, 0)

    @property
    def beyond_tight(self) -> Tensor:
        return self.error > self.tight

    @cached_property
    def tight_with_emulation(self) -> Tensor:
        """The tight budget, raised where sound kernels' errors add up instead of cancelling."""
        outputs = emulation.sound_outputs(self.problem, self.cells, self.arithmetic)
        return self.tight.maximum(self.tight / 2 + 2 * self._worst_error(outputs))

    @cached_property
    def coarse_terms(self) -> CoarseTerms:
        return coarse_terms(self.problem, self.cells, self.precision)

    @cached_property
    def coarse(self) -> Tensor:
        return self.tight + self.coarse_terms.totals + self.coarse_terms.through_logits

    @cached_property
    def coarse_error(self) -> Tensor:
        """The error that counts against the coarse budget, which lets a row be rescaled."""
        error = error_after_gain(self.output, self.expected, self.coarse_terms.log_gain)
        return error.where(self.checkable, 0)

    @cached_property
    def emulated_coarse_error(self) -> Tensor:
        outputs = emulation.coarse_outputs(self.problem, self.cells, self.precision)
        return self._worst_error(outputs)

    @cached_property
    def coarse_ratio(self) -> Tensor:
        """The error over the coarse budget, which rises where coarse kernels' errors add up."""
        budget = self.coarse
        if (self.coarse_error > budget).any():
            emulated = self.tight_with_emulation + self.coarse / 2 + 2 * self.emulated_coarse_error
            budget = budget.maximum(emulated)
        return self.coarse_error / budget

    @property
    def beyond_coarse(self) -> Tensor:
        """Cells that no coarse kernel explains."""
        return self.coarse_ratio > 1

    def _worst_error(self, outputs: list[Tensor]) -> Tensor:
        return distance(torch.stack(outputs), self.expected).amax(dim=0)
