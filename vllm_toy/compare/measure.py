"""Measures how much one layer's tensors differ between two sides, over the rows that they share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.compare import limits
from vllm_toy.compare.sides import HeadRow, Rows
from vllm_toy.errors import InputError
from vllm_toy.oracle.precision import drift_roundoff

INPUTS = ("query", "key", "value")


@dataclass(frozen=True)
class Measurement:
    rows: int
    # By tensor: the relative difference in the head where it is largest, and that head.
    differences: dict[str, float]
    heads: dict[str, int]
    roundoff: float
    growth: float  # By how much attention may magnify a difference of its inputs.

    @property
    def inputs(self) -> float:
        return max(self.differences[name] for name in INPUTS)

    @property
    def output(self) -> float:
        return self.differences["output"]


class _Cell(NamedTuple):
    """A head of a row that both sides hold."""

    row: int  # Among the shared rows.
    head: int
    a: HeadRow
    b: HeadRow


def measure(name: str, a: Rows, b: Rows, uses_tf32: bool) -> Measurement | None:
    """None if the two sides of the layer `name` share no head of any row."""
    fewer, more = sorted((a, b), key=len)
    shared = [key for key in fewer if key in more]
    cells = []
    for row, key in enumerate(shared):
        cells += [_Cell(row, head, a[key][head], b[key][head]) for head in a[key] if head in b[key]]
    if not cells:
        return None
    rows = torch.tensor([cell.row for cell in cells])
    heads = torch.tensor([cell.head for cell in cells])

    differences = {}
    worst_heads = {}
    dtypes = set()
    for tensor in HeadRow._fields:
        of_a = [getattr(cell.a, tensor) for cell in cells]
        of_b = [getattr(cell.b, tensor) for cell in cells]
        if len({x.shape for x in of_a + of_b}) > 1:
            raise InputError(
                f"the traces come from different models: the head sizes of {name} differ. "
                "If a directory holds runs of several models, name one run in it"
            )
        dtypes |= {x.dtype for x in of_a + of_b}
        by_head = _difference_by_head(torch.stack(of_a), torch.stack(of_b), rows, heads)
        differences[tensor] = float(by_head.max())
        worst_heads[tensor] = int(by_head.argmax())

    worst = [cell.a for cell in cells if cell.head == worst_heads["output"]]
    queries = torch.stack([row.query for row in worst])
    keys = torch.stack([row.key for row in worst])
    return Measurement(
        rows=len(shared),
        differences=differences,
        heads=worst_heads,
        roundoff=drift_roundoff(*dtypes, uses_tf32=uses_tf32),
        growth=limits.growth_in_attention(queries, keys),
    )


def _difference_by_head(a: Tensor, b: Tensor, rows: Tensor, heads: Tensor) -> Tensor:
    """The root mean square relative difference, by global head.

    `a` and `b` are `[cells, D]`. `rows` and `heads` are `[cells]`, and say where each cell is.
    """
    a = a.double()
    b = b.double()
    # Against the row's typical head, so that neither a quiet head nor a huge row dominates.
    sizes = (a.square() + b.square()).sum(dim=1).nan_to_num_(0, 0) / 2
    typical = rows.bincount(sizes) / rows.bincount()
    squares = (a - b).square().sum(dim=1).nan_to_num_(math.inf, math.inf)
    relative = (squares / typical[rows].maximum(sizes)).nan_to_num_(0, math.inf)
    mean = heads.bincount(relative) / heads.bincount().clamp(min=1)
    # A head that the two sides do not share must never be the worst.
    return mean.sqrt().where(heads.bincount() > 0, -1)
