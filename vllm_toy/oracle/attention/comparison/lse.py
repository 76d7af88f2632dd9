"""Compares the kernel's log-sum-exp with the exact one, and names the usual mistakes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.rounding.budgets import Arithmetic, lse_budget
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.precision import of_dtype


class _LseFault(NamedTuple):
    condition: str  # Completes "Cause: ...".
    lse: Tensor  # [B, H, r]


@dataclass(frozen=True)
class LseScan:
    """A kernel's log-sum-exp beside the exact one and its budgets, each `[B, H, r]` on the CPU."""

    got: Tensor
    expected: Tensor
    top_logit: Tensor
    tight: Tensor
    coarse: Tensor
    checkable: Tensor
    sinks: Tensor | None  # [H]

    @classmethod
    def run(cls, problem: Problem, lse: Tensor, arithmetic: Arithmetic, rows: Tensor) -> "LseScan":
        """Compare the ascending `rows` of `lse`, `[B, H, L]`."""
        got = lse.cpu().double()[..., rows]
        scan = cls(
            got=got,
            expected=torch.empty_like(got),
            top_logit=torch.empty_like(got),
            tight=torch.empty_like(got),
            coarse=torch.empty_like(got),
            checkable=torch.empty_like(got, dtype=torch.bool),
            sinks=None if problem.sinks is None else problem.sinks.cpu(),
        )
        for batch in range(problem.batch_size):
            for chunk in chunks(problem, problem.cells(batch, rows)):
                exact = chunk.softmax()
                budget = lse_budget(chunk, exact, arithmetic, of_dtype(lse.dtype))
                scan.expected[batch][chunk.place] = exact.log_sum.cpu()
                scan.top_logit[batch][chunk.place] = exact.top_logit.cpu()
                scan.tight[batch][chunk.place] = budget.tight.cpu()
                scan.coarse[batch][chunk.place] = budget.coarse.cpu()
                scan.checkable[batch][chunk.place] = chunk.checkable.cpu()
        return scan

    @property
    def ratio(self) -> Tensor:
        """The error over the tight budget, and 0 where a row cannot be checked."""
        return self._error(self.expected) / self.tight

    def diagnosis(self) -> Diagnosis:
        if self._fits(self.expected, self.tight):
            return JUST_ROUNDING
        off = f"The log-sum-exp is off by up to {float(self._error(self.expected).max()):.3g}."
        is_coarse = self._fits(self.expected, self.coarse)
        # Inside the coarse budget, a mistake has to fit tightly to count.
        budget = self.tight if is_coarse else 2 * self.coarse
        for fault in self._faults(is_coarse):
            if self._fits(fault.lse, budget):
                evidence = f"{off} Cause: {fault.condition}."
                return Diagnosis(Verdict.BUG, [Explanation("lse_wrong", evidence)])
        if is_coarse:
            evidence = f"{off} Rounded logits or sums explain that; keep them in float32."
            return Diagnosis(
                Verdict.PRECISION_LOSS, [Explanation("softmax_low_precision", evidence)]
            )
        return Diagnosis(Verdict.BUG, [Explanation("lse_wrong", off)])

    def _error(self, expected: Tensor) -> Tensor:
        error = (self.got - expected).abs_().nan_to_num_(torch.inf, torch.inf)
        return error.where(self.checkable, 0)

    def _fits(self, expected: Tensor, budget: Tensor) -> bool:
        return bool((self._error(expected) <= budget)[self.checkable].all())

    def _faults(self, is_coarse: bool) -> list[_LseFault]:
        exact = self.expected
        faults = [
            _LseFault("it is in base 2, not the natural logarithm", exact / math.log(2)),
            _LseFault("the largest logit is not added back", exact - self.top_logit),
        ]
        if self.sinks is not None:
            share_of_keys = -(self.sinks[:, None] - exact).expm1()
            faults.append(_LseFault("it leaves out the sinks", exact + share_of_keys.log()))
        # Any few rows fit some offset, and coarse rounding can give many rows the same one.
        if not is_coarse and self.checkable.sum() >= 4:
            offset = float((self.got - exact)[self.checkable].median())
            faults.append(_LseFault(f"{offset:.3g} is added to every row", exact + offset))
        return faults
