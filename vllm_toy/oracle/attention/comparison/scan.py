"""The pass over all rows: each row's error against its budgets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison, distance
from vllm_toy.oracle.attention.comparison.health import HealthMonitor
from vllm_toy.oracle.attention.exact.blocks import blocks
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.rounding.tight_budget import Arithmetic, tight_budget
from vllm_toy.oracle.finding import Location
from vllm_toy.oracle.precision import FLOAT16

Progress = Callable[[int, int], None]


@dataclass
class Scan:
    problem: Problem
    output: Tensor  # [B, H, L, Dv]
    arithmetic: Arithmetic
    rows: Tensor  # [r]: the rows that were checked
    ratio: Tensor  # [B, H, r] on the CPU: error over tight budget, 0 where not checkable
    num_checked: int = 0
    max_abs_error: float = 0.0
    relative_error: float = 0.0
    health: tuple[str, ...] = ()

    @classmethod
    def run(
        cls,
        problem: Problem,
        output: Tensor,
        arithmetic: Arithmetic,
        rows: Tensor,
        progress: Progress | None = None,
    ) -> "Scan":
        ratio = torch.zeros(len(output), problem.num_heads, len(rows), dtype=torch.float64)
        scan = cls(problem, output, arithmetic, rows, ratio)
        monitor = HealthMonitor(problem, arithmetic.precision == FLOAT16)
        heads = torch.arange(problem.num_heads)
        error_squares = expected_squares = 0.0
        done = 0
        for batch in range(len(output)):
            for block in blocks(problem, Cells(batch, heads, rows)):
                softmax, checkable = block.softmax(), block.checkable
                budget, square_sum = tight_budget(block, softmax, arithmetic)
                monitor.observe(batch, block, softmax, square_sum)
                got = Cells(batch, heads[block.place[0]], rows[block.place[1]]).of(output)
                error = distance(got, softmax.output).where(checkable, 0)
                ratio[batch][block.place] = (error / budget).nan_to_num_(0, torch.inf).cpu()
                largest = (got - softmax.output).abs_().amax(-1).nan_to_num_(torch.inf, torch.inf)
                scan.max_abs_error = max(
                    scan.max_abs_error, float(largest.where(checkable, 0).max())
                )
                scan.num_checked += int(checkable.sum())
                error_squares += float(error.square().sum())
                expected_squares += float(softmax.output[checkable].square().sum())
                if progress is not None:
                    progress(done := done + checkable.numel(), ratio.numel())
        if error_squares:
            scan.relative_error = (
                (error_squares / expected_squares) ** 0.5 if expected_squares else torch.inf
            )
        scan.health = monitor.flags()
        scan._excuse_correlated_rounding()
        return scan

    def locate(self, flat_index: int) -> Location:
        rest, row = divmod(flat_index, len(self.rows))
        return Location(*divmod(rest, self.problem.num_heads), int(self.rows[row]))

    @property
    def worst(self) -> Location:
        return self.locate(int(self.ratio.argmax()))

    def compare(self, cells: Cells) -> Comparison:
        return Comparison(self.problem, cells, cells.of(self.output), self.arithmetic)

    def _offenders(self) -> Iterator[tuple[Comparison, Tensor]]:
        """Cells outside the tight budget, worst first, with their places in `self.rows`."""
        by_head = self.ratio.amax(dim=-1)
        for index in by_head.flatten().argsort(descending=True)[: int((by_head > 1).sum())]:
            batch, head = divmod(int(index), self.problem.num_heads)
            ratio = self.ratio[batch, head]
            order = ratio.argsort(descending=True)[: int((ratio > 1).sum())]
            # A few rows first: one of them usually settles the matter.
            for places in (order[:8], *order[8:].split(256)):
                if len(places := places.sort().values):
                    yield (
                        self.compare(Cells(batch, torch.tensor([head]), self.rows[places])),
                        places,
                    )

    def _excuse_correlated_rounding(self) -> None:
        for comparison, places in self._offenders():
            ratio = (comparison.error / comparison.tight_with_emulation)[0].cpu()
            self.ratio[comparison.cells.batch, comparison.cells.heads[0], places] = ratio
            if ratio.max() > 1:
                return

    def excuse_coarse_rounding(self) -> None:
        """Measure the cells outside the tight budget against the coarse one."""
        for comparison, places in list(self._offenders()):
            batch, heads, _ = comparison.cells
            self.ratio[batch, heads[0], places] = comparison.coarse_ratio[0].cpu()

    def first_beyond_coarse(self) -> Location | None:
        """Return a cell that no coarse kernel explains, if there is one."""
        for comparison, _ in self._offenders():
            if comparison.beyond_coarse.any():
                batch, heads, rows = comparison.cells
                excess = (comparison.coarse_error / comparison.coarse).where(
                    comparison.beyond_coarse, 0
                )
                return Location(batch, int(heads[0]), int(rows[int(excess.argmax())]))
        return None

    def probe(self, focus: Location, num_rows: int, max_elements: int) -> Comparison:
        """A small comparison around `focus`: its head first, the worst rows, and a fair sample."""
        ratio = self.ratio[focus.batch]
        num_heads = max(2, max_elements // (num_rows * self.problem.num_keys))
        heads = ratio.amax(dim=-1).argsort(descending=True, stable=True)
        heads = torch.cat([torch.tensor([focus.head]), heads[heads != focus.head]])[:num_heads]
        worst = ratio[focus.head].argsort(descending=True)[: num_rows // 4]
        spread = torch.linspace(0, len(self.rows) - 1, num_rows * 3 // 4).round().long()
        if len(self.rows) <= num_rows:
            spread = torch.arange(len(self.rows))
        rows = torch.cat([torch.tensor([focus.row]), self.rows[worst], self.rows[spread]]).unique()
        return self.compare(Cells(focus.batch, heads, rows))
