"""Measures how much two sides' tensors differ, over the rows that they share."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from vllm_toy.compare.sides import Cell, PassFile, PassRows, Side, Site
from vllm_toy.errors import InputError
from vllm_toy.oracle.precision import drift_roundoff
from vllm_toy.trace.parts import PARITY_LOGITS

T = TypeVar("T")
_Cells = Mapping[Cell, Sequence[Tensor]]

INPUTS = ("query", "key", "value")
_OPEN_FILES = 16


@dataclass(frozen=True)
class Differences:
    """How far apart two sides are at one site. A part has an output only."""

    rows: int = 0
    # By tensor: the root mean square of the rows' relative differences, in the head where that is
    # largest, and that head.
    sizes: dict[str, float] = field(default_factory=dict)
    heads: dict[str, int] = field(default_factory=dict)
    roundoff: float = 0.0  # Of the coarser side.
    typical_logit: float = 0.0  # Of attention, in the head whose output differs most.

    @property
    def inputs(self) -> float:
        return max(self.sizes.get(name, 0.0) for name in INPUTS)

    @property
    def output(self) -> float:
        return self.sizes["output"]

    @property
    def largest(self) -> float:
        return max(self.sizes.values())


def measure_layer(
    site: Site, a: Sequence[_Cells], b: Sequence[_Cells], uses_tf32: bool
) -> Iterator[Differences]:
    """Measure each pair of repeats of an attention layer that share a head of some row."""
    for of_a, of_b in _pairs_of_repeats(a, b):
        fewer, more = sorted((of_a, of_b), key=len)
        if cells := [cell for cell in fewer if cell in more]:
            yield _measure_cells(site.name, cells, of_a, of_b, uses_tf32)


def _measure_cells(
    name: str, cells: Sequence[Cell], a: _Cells, b: _Cells, uses_tf32: bool
) -> Differences:
    numbers = {key: row for row, key in enumerate(dict.fromkeys(key for key, _ in cells))}
    rows = torch.tensor([numbers[key] for key, _ in cells])
    heads = torch.tensor([head for _, head in cells])
    counts = heads.bincount()
    sizes = {}
    worst_heads = {}
    dtypes = set()
    for index, tensor in enumerate((*INPUTS, "output")):
        vectors = [side[cell][index] for side in (a, b) for cell in cells]
        if len({x.shape for x in vectors}) > 1:
            raise _different_models(f"the head sizes of {name}")
        dtypes |= {x.dtype for x in vectors}
        of_a, of_b = torch.stack(vectors[: len(cells)]), torch.stack(vectors[len(cells) :])
        mean = heads.bincount(_relative_squares(of_a, of_b, rows)) / counts.clamp(min=1)
        by_head = mean.sqrt().where(counts > 0, -1)  # A head that is not shared is never the worst.
        sizes[tensor] = float(by_head.max())
        worst_heads[tensor] = int(by_head.argmax())

    worst = [a[key, head] for key, head in cells if head == worst_heads["output"]]
    query, key, _, _ = (torch.stack(vectors) for vectors in zip(*worst, strict=True))
    logit = float(_typical_norm(query) * _typical_norm(key)) / query.shape[1]  # At the usual scale.
    unit = drift_roundoff(*dtypes, uses_tf32=uses_tf32)
    return Differences(len(numbers), sizes, worst_heads, unit, logit)


def measure_parts(a: Side, b: Side, layers: Sequence[Differences]) -> dict[str, list[Differences]]:
    """Measure each part, by name. Of the pairs of repeats with as many rows, keep the worst.

    A file holds every part of a pass, so all parts are measured together.
    """
    # The tensors do not give the roundoff, since logits are often kept in a finer dtype.
    named = [getattr(torch, manifest.dtype, None) for manifest in a.manifests + b.manifests]
    dtypes = [each for each in named if isinstance(each, torch.dtype) and each.is_floating_point]
    unit = max([drift_roundoff(torch.float32, *dtypes), *(layer.roundoff for layer in layers)])
    # The limit depends on the number of rows, so the largest difference need not be the worst.
    worst: dict[str, dict[int, Differences]] = defaultdict(dict)
    for runs in itertools.product(a.pass_rows, b.pass_rows):
        for of_a, of_b in _pairs_of_repeats(*runs):
            squares: dict[str, list[float]] = defaultdict(list)
            for name, x, y in _shared_outputs(of_a, of_b):
                squares[name] += _relative_squares(x, y, torch.arange(len(x))).tolist()
            for name, by_row in squares.items():
                size = math.sqrt(sum(by_row) / len(by_row))
                rows = len(by_row)
                if rows not in worst[name] or size > worst[name][rows].output:
                    worst[name][rows] = Differences(rows, {"output": size}, roundoff=unit)
    return {name: list(by_rows.values()) for name, by_rows in worst.items()}


def _shared_outputs(a: PassRows, b: PassRows) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield a part's name and both sides' `[rows, width]`, for one pair of files at a time."""
    load = functools.lru_cache(_OPEN_FILES)(PassFile.load)
    shared = sorted((row, b[key]) for key, row in a.items() if key in b)
    for files, pairs in itertools.groupby(shared, lambda pair: (pair[0][0], pair[1][0])):
        rows_a, rows_b = ([row for _, row in side] for side in zip(*pairs, strict=True))
        of_a, of_b = (load(file) for file in files)
        for name in of_a.keys() & of_b.keys():
            x, y = of_a[name][rows_a], of_b[name][rows_b]
            if x.shape != y.shape:
                raise _different_models(f"the widths of {name}")
            if name == PARITY_LOGITS:
                is_computed = ~(x.isnan().all(dim=1) | y.isnan().all(dim=1))
                x, y = x[is_computed], y[is_computed]
            if len(x):
                yield name, x, y


def _pairs_of_repeats(a: Sequence[T], b: Sequence[T]) -> Iterator[tuple[T, T]]:
    """Pair each repeat with the other side's first, which has every row, to stay in linear time."""
    if a and b:
        yield from ((repeat, b[0]) for repeat in a)
        yield from ((a[0], repeat) for repeat in b[1:])


def _relative_squares(a: Tensor, b: Tensor, rows: Tensor) -> Tensor:
    """The squared relative difference of each pair of vectors. It is infinite for NaN.

    `a` and `b` are `[cells, D]`. `rows`, `[cells]`, says which of them are heads of the same row.
    """
    a = a.double()
    b = b.double()
    # Against the row's typical head, so that neither a quiet head nor a huge row dominates.
    sizes = (a.square() + b.square()).sum(dim=1).nan_to_num_(0, 0) / 2
    typical = rows.bincount(sizes) / rows.bincount()
    squares = (a - b).square().sum(dim=1).nan_to_num_(math.inf, math.inf)
    return (squares / typical[rows].maximum(sizes)).nan_to_num_(0, math.inf)


def _typical_norm(rows: Tensor) -> Tensor:
    return rows.double().nan_to_num(0, 0, 0).norm(dim=1).median()


def _different_models(what: str) -> InputError:
    return InputError(
        f"the traces come from different models: {what} differ. "
        "If a directory holds runs of several models, name one run in it"
    )
