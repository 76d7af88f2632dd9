"""Scans all checked rows for errors outside the tight budget, and picks cells to examine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison, distance
from vllm_toy.oracle.attention.comparison.health import HealthMonitor
from vllm_toy.oracle.attention.exact import Chunk, chunks
from vllm_toy.oracle.attention.problem import Cells, Problem, evenly_spaced
from vllm_toy.oracle.attention.rounding.budgets import Arithmetic, tight_budget
from vllm_toy.oracle.finding import Location
from vllm_toy.oracle.op import Progress
from vllm_toy.oracle.precision import FLOAT16

_PROBE_ROWS = 64
_PROBE_LOGITS = 2**20


class FailingRows(NamedTuple):
    """Some rows of one head that lie outside the tight budget."""

    comparison: CellComparison  # Of [1, n] cells.
    places: Tensor  # [n]: where the rows stand in `Scan.rows`


@dataclass
class Scan:
    """Each checked row's error over its tight budget, and the totals of one call."""

    problem: Problem
    output: Tensor  # [B, H, L, Dv]
    arithmetic: Arithmetic
    rows: Tensor  # [r]: the rows that were checked
    ratio: Tensor  # [B, H, r] on the CPU: error over tight budget, 0 where not checkable
    num_checked: int = 0
    max_abs_error: float = 0.0
    error_squares: float = 0.0
    expected_squares: float = 0.0
    health: tuple[str, ...] = ()
    num_without_keys: int = 0
    num_non_finite: int = 0
    # [B, H, r], if there are any: rows that see no key, and whose output is not finite.
    nan_without_keys: Tensor | None = None
    non_finite_heads: Tensor | None = None  # [B, H], if some row sees NaN or infinity.

    @classmethod
    def run(
        cls,
        problem: Problem,
        output: Tensor,
        arithmetic: Arithmetic,
        rows: Tensor,
        progress: Progress | None = None,
    ) -> "Scan":
        """Compute, budget and compare `rows` a chunk at a time, since all logits would not fit."""
        ratio = torch.zeros(problem.batch_size, problem.num_heads, len(rows), dtype=torch.float64)
        scan = cls(problem, output, arithmetic, rows, ratio)
        monitor = HealthMonitor(problem, works_in_float16=arithmetic.precision == FLOAT16)
        num_done = 0
        for batch in range(problem.batch_size):
            for chunk in chunks(problem, problem.cells(batch, rows)):
                exact = chunk.softmax()
                budget = tight_budget(chunk, exact, arithmetic)
                scan._compare_chunk(chunk, exact.output, budget.allowed)
                monitor.observe(chunk, exact, budget.weight_squares)
                num_done += chunk.num_visible.numel()
                if progress is not None:
                    progress(num_done, ratio.numel())
        scan._judge_rows_without_keys()
        scan.health = monitor.flags()
        scan._allow_correlated_rounding()
        return scan

    def _compare_chunk(self, chunk: Chunk, expected: Tensor, budget: Tensor) -> None:
        checkable = chunk.checkable
        got = chunk.cells.of(self.output)
        error = distance(got, expected).where(checkable, 0)
        ratio = (error / budget).nan_to_num_(0, torch.inf)
        self.ratio[chunk.cells.batch][chunk.place] = ratio.cpu()

        largest = (got - expected).abs_().amax(-1).nan_to_num_(torch.inf, torch.inf)
        self.max_abs_error = max(self.max_abs_error, float(largest.where(checkable, 0).max()))
        num_checkable = int(checkable.sum())
        self.num_checked += num_checkable
        self.error_squares += float(error.square().sum())
        self.expected_squares += float(expected[checkable].square().sum())
        if num_checkable < checkable.numel():
            self._count_left_out(chunk, got)

    def _count_left_out(self, chunk: Chunk, got: Tensor) -> None:
        is_empty = chunk.num_visible == 0
        is_finite_query = chunk.cells.of(self.problem.query).isfinite().all(dim=-1)
        nan_without_keys = is_empty & is_finite_query & ~got.isfinite().all(dim=-1)
        batch = chunk.cells.batch
        self.num_without_keys += int(is_empty.sum())
        if nan_without_keys.any():
            if self.nan_without_keys is None:
                self.nan_without_keys = torch.zeros_like(self.ratio, dtype=torch.bool)
            self.nan_without_keys[batch][chunk.place] = nan_without_keys.cpu()
        if chunk.sees_non_finite.any():
            self.num_non_finite += int(chunk.sees_non_finite.sum())
            if self.non_finite_heads is None:
                self.non_finite_heads = torch.zeros(self.ratio.shape[:2], dtype=torch.bool)
            heads = chunk.cells.heads.cpu()
            self.non_finite_heads[batch, heads] |= chunk.sees_non_finite.any(dim=-1).cpu()

    def _judge_rows_without_keys(self) -> None:
        """Fail the rows that see no key and whose output is not finite.

        A head with NaN in its inputs is exempt, because an additive mask does not hide NaN.
        """
        if self.nan_without_keys is None:
            return
        if self.non_finite_heads is not None:
            self.nan_without_keys[self.non_finite_heads] = False
        num_failed = int(self.nan_without_keys.sum())
        if not num_failed:
            self.nan_without_keys = None
            return
        self.num_without_keys -= num_failed
        self.num_checked += num_failed
        self.max_abs_error = torch.inf

    @property
    def is_within_budget(self) -> bool:
        return bool(self.ratio.max() <= 1)

    @property
    def relative_error(self) -> float:
        return relative_error(self.error_squares, self.expected_squares)

    @property
    def worst(self) -> Location:
        return self.place_of_largest(self.ratio)

    def place_of_largest(self, x: Tensor) -> Location:
        """The cell in which `x`, `[B, H, r]`, is largest."""
        rest, place = divmod(int(x.argmax()), len(self.rows))
        batch, head = divmod(rest, self.problem.num_heads)
        return Location(batch, head, int(self.rows[place]))

    def compare(self, cells: Cells) -> CellComparison:
        return CellComparison(self.problem, cells, cells.of(self.output), self.arithmetic)

    def failing_rows(self) -> Iterator[FailingRows]:
        """Yield every cell outside the tight budget, in groups, worst first."""
        for index in _above_one(self.ratio.amax(dim=-1).flatten()):
            batch, head = divmod(int(index), self.problem.num_heads)
            order = _above_one(self.ratio[batch, head])
            # A few rows first: one of them usually settles the matter.
            for group in (order[:8], *order[8:].split(256)):
                if len(group):
                    places = group.sort().values
                    cells = Cells(batch, torch.tensor([head]), self.rows[places])
                    yield FailingRows(self.compare(cells), places)

    def _allow_correlated_rounding(self) -> None:
        """Raise the budget of failing rows where emulated sound kernels err as much."""
        for failing_rows in self.failing_rows():
            comparison = failing_rows.comparison
            ratio = comparison.error / comparison.tight_with_emulation
            self._revise(failing_rows, ratio)
            if ratio.max() > 1:
                return

    def allow_coarse_rounding(self) -> None:
        """Measure the cells outside the tight budget against the coarse one."""
        for failing_rows in list(self.failing_rows()):
            self._revise(failing_rows, failing_rows.comparison.coarse_ratio)

    def _revise(self, failing_rows: FailingRows, ratio: Tensor) -> None:
        cells = failing_rows.comparison.cells
        self.ratio[cells.batch, cells.heads[0], failing_rows.places] = ratio[0].cpu()


def first_beyond_coarse(scan: Scan) -> Location | None:
    """Return a cell that no coarse kernel explains, if there is one."""
    for failing_rows in scan.failing_rows():
        comparison = failing_rows.comparison
        if comparison.beyond_coarse.any():
            excess = comparison.coarse_error / comparison.coarse
            worst = int(excess.where(comparison.beyond_coarse, 0).argmax())
            cells = comparison.cells
            return Location(cells.batch, int(cells.heads[0]), int(cells.rows[worst]))
    return None


def probe_around(scan: Scan, focus: Location) -> CellComparison:
    """Pick the cells on which to try faults: the head of `focus` first, then the worst heads."""
    ratio = scan.ratio[focus.batch]
    num_heads = max(2, _PROBE_LOGITS // (_PROBE_ROWS * scan.problem.num_keys))
    worst_heads = ratio.amax(dim=-1).argsort(descending=True, stable=True)
    other_heads = worst_heads[worst_heads != focus.head]
    heads = torch.cat([torch.tensor([focus.head]), other_heads])[:num_heads]
    return scan.compare(Cells(focus.batch, heads, rows_around(scan, focus, _PROBE_ROWS)))


def rows_around(scan: Scan, focus: Location, num_rows: int) -> Tensor:
    """About `num_rows` ascending rows: that of `focus`, its head's worst, and a fair sample."""
    worst = scan.ratio[focus.batch, focus.head].argsort(descending=True)[: num_rows // 4]
    if len(scan.rows) <= num_rows:
        spread = torch.arange(len(scan.rows))
    else:
        spread = evenly_spaced(len(scan.rows), num_rows * 3 // 4)
    return torch.cat([torch.tensor([focus.row]), scan.rows[worst], scan.rows[spread]]).unique()


def places_of_largest(x: Tensor, count: int) -> Tensor:
    """The ascending indices of the `count` largest entries of `x`, `[n]`, or of all."""
    return x.topk(min(count, len(x))).indices.sort().values


def relative_error(error_squares: float, expected_squares: float) -> float:
    if not error_squares:
        return 0.0
    if not expected_squares:
        return torch.inf
    return (error_squares / expected_squares) ** 0.5


def _above_one(ratio: Tensor) -> Tensor:
    """The indices at which `ratio`, `[n]`, is above 1, largest first."""
    count = int((ratio > 1).sum())
    return ratio.argsort(descending=True)[:count]
