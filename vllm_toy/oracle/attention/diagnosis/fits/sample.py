"""The cells to which a fault is fitted."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.problem import Cells, Problem

_FEW_ROWS = 16


@dataclass(frozen=True)
class FitSample:
    probe: CellComparison
    scope: Tensor  # [h, r]: the cells that count

    @property
    def problem(self) -> Problem:
        return self.probe.problem

    @property
    def cells(self) -> Cells:
        return self.probe.cells

    @cached_property
    def excess(self) -> Tensor:
        """The error over the tight budget, `[h, r]`, in the cells that count."""
        return (self.probe.error / self.probe.tight).where(self.scope, 0).nan_to_num(0)

    @cached_property
    def noise(self) -> Tensor:
        """The tight budget, `[h, r]`; infinite where a cell does not count."""
        return self.probe.tight.clamp(min=1e-150).where(self.scope, torch.inf)

    @cached_property
    def trimmed(self) -> "FitSample":
        """Without the heads and rows in which no cell counts."""
        return self.thinned(*self.scope.shape)

    @cached_property
    def few_rows(self) -> "FitSample":
        return self.thinned(len(self.cells.heads), _FEW_ROWS)

    def thinned(self, num_heads: int, num_rows: int) -> "FitSample":
        """The worst heads. Half of the rows are the worst, and the others are spread out."""
        scope = self.scope.cpu()
        excess = self.excess.cpu().where(scope, -1)
        worst_heads = excess.amax(dim=1).argsort(descending=True)
        heads = worst_heads[: min(num_heads, int(scope.any(dim=1).sum()))].sort().values

        rows = scope[heads].any(dim=0).nonzero().flatten()
        if len(rows) > num_rows:
            worst = excess[heads].amax(dim=0).topk((num_rows + 1) // 2).indices
            spread = torch.linspace(0, len(rows) - 1, num_rows // 2).round().long()
            rows = torch.cat([worst, rows[spread]]).unique()
        return self.at(heads, rows)

    def at(self, heads: Tensor, rows: Tensor) -> "FitSample":
        """Some heads and rows, given by their ascending places in `cells`."""
        if (len(heads), len(rows)) == self.scope.shape:
            return self
        cells = Cells(self.cells.batch, self.cells.heads[heads], self.cells.rows[rows])
        probe = replace(self.probe, cells=cells, output=self.probe.output[heads][:, rows])
        return FitSample(probe, self.scope[heads][:, rows])
