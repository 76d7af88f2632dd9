"""Says which patch of which image each row of a vision case is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE


@dataclass(frozen=True)
class Grid:
    image: int  # Among those of the call.
    first_row: int  # Before `start`, if the image has a class token.
    start: int  # The row of its first patch.
    rows: int
    columns: int
    order: Tensor  # [patches]: where each stands in the image, counted line by line
    is_assumed: bool  # The case does not state the shape.

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.size

    def patch(self, row: int) -> tuple[int, int] | None:
        """Its row and column in the image. None for a class token."""
        if not self.start <= row < self.end:
            return None
        return divmod(int(self.order[row - self.start]), self.columns)

    def arranged(self, values: Tensor) -> Tensor:
        """`[patches]` as `[rows, columns]`."""
        return values[self.order.argsort()].reshape(self.rows, self.columns)


def grids_of(case: Case) -> list[Grid]:
    shapes, lengths = _images(case)
    patch_order = case.tensors.get("patch_order")
    is_assumed = case.op is not ROPE and "grids" not in case.tensors
    grids = []
    first_row = 0
    for image, (rows, columns) in enumerate(shapes):
        end = first_row + lengths[image]
        start = end - rows * columns
        if start < end and start - first_row <= 1:
            order = torch.arange(end - start) if patch_order is None else patch_order[start:end]
            grids.append(Grid(image, first_row, start, rows, columns, order, is_assumed))
        first_row = end
    return grids


def grid_at(grids: Sequence[Grid], row: int) -> Grid | None:
    return next((grid for grid in grids if grid.first_row <= row < grid.end), None)


def _images(case: Case) -> tuple[Sequence[tuple[int, int]], list[int]]:
    """Each one's rows and columns, and its length. Without grids, equal ones count as square."""
    if case.op is ROPE:
        shapes = case.spec.grids or ()
    elif "grids" in case.tensors:
        shapes = case.tensors["grids"].tolist()
    else:
        seq_lens = case.spec.seq_lens
        lengths = [len(case.tensors["key"])] if seq_lens is None else seq_lens.tolist()
        if len(set(lengths)) > 1:
            return (), []
        return [(math.isqrt(length), math.isqrt(length)) for length in lengths], lengths
    return shapes, [rows * columns for rows, columns in shapes]
