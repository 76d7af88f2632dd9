"""A kernel's output beside what a problem expects, on some cells."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.exact.blocks import Block, collect
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding import emulation
from vllm_toy.oracle.attention.rounding.tight_budget import (
    Arithmetic,
    Exposure,
    error_after_gain,
    exposure,
    tight_budget,
)


def distance(a: Tensor, b: Tensor) -> Tensor:
    """The norm of each row's difference; infinite where a value is not finite."""
    return vector_norm(a - b, dim=-1).nan_to_num_(torch.inf, torch.inf)


@dataclass(frozen=True)
class Comparison:
    """Each property is `[h, r]` unless it says otherwise, and is computed on first use."""

    problem: Problem
    cells: Cells
    output: Tensor  # [h, r, Dv] float64
    arithmetic: Arithmetic

    def collect(self, measure: Callable[[Block], Iterable[Tensor]]) -> list[Tensor]:
        return collect(self.problem, self.cells, lambda block: list(measure(block)))

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        def measure(block: Block) -> list[Tensor]:
            softmax = block.softmax()
            budget, _ = tight_budget(block, softmax, self.arithmetic)
            return [softmax.output, budget, block.checkable, softmax.log_sum, block.num_visible]

        return self.collect(measure)

    @property
    def expected(self) -> Tensor:
        """`[h, r, Dv]`."""
        return self._exact[0]

    @property
    def tight(self) -> Tensor:
        return self._exact[1]

    @property
    def checkable(self) -> Tensor:
        return self._exact[2]

    @property
    def log_sum(self) -> Tensor:
        return self._exact[3]

    @property
    def num_visible(self) -> Tensor:
        return self._exact[4]

    @functools.cached_property
    def error(self) -> Tensor:
        return distance(self.output, self.expected).where(self.checkable, 0)

    def _worst_of(self, kernels: Callable[[Block, Arithmetic], Iterable[Tensor]]) -> Tensor:
        outputs = self.collect(lambda block: kernels(block, self.arithmetic))
        return distance(torch.stack(outputs), self.expected).amax(dim=0)

    @functools.cached_property
    def tight_with_emulation(self) -> Tensor:
        """The tight budget, raised where sound kernels' errors add up instead of cancelling."""
        return self.tight.maximum(self.tight / 2 + 2 * self._worst_of(emulation.sound_outputs))

    @functools.cached_property
    def exposure(self) -> Exposure:
        return Exposure(*self.collect(lambda b: exposure(b, b.softmax(), self.arithmetic)))

    @functools.cached_property
    def coarse(self) -> Tensor:
        logits, operands, totals, _ = self.exposure
        return self.tight + totals + logits.hypot(operands)

    @functools.cached_property
    def coarse_error(self) -> Tensor:
        """The error that counts against the coarse budget."""
        error = error_after_gain(self.output, self.expected, self.exposure.log_gain)
        return error.where(self.checkable, 0)

    @functools.cached_property
    def emulated_coarse_error(self) -> Tensor:
        return self._worst_of(emulation.coarse_outputs)

    @functools.cached_property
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
