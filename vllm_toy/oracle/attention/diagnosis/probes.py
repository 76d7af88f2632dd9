"""Chooses the few cells on which faults are tried."""

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.finding import Location

_PROBE_ROWS = 64
_PROBE_LOGITS = 2**20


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
    """A small comparison around `focus`: its head first, the worst rows, and a fair sample."""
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
        spread = torch.linspace(0, len(scan.rows) - 1, num_rows * 3 // 4).round().long()
    return torch.cat([torch.tensor([focus.row]), scan.rows[worst], scan.rows[spread]]).unique()


def places_of_largest(x: Tensor, count: int) -> Tensor:
    """Where up to `count` of the largest of `x`, `[n]`, stand, ascending."""
    return x.topk(min(count, len(x))).indices.sort().values
