"""Reads what one trace brings to a diff of the whole model, and measures it against another's."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import safetensors
import safetensors.torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.trace.parts import PARITY_LOGITS
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import RowKey

T = TypeVar("T")

_OPEN_FILES = 16


class _File(NamedTuple):
    path: Path
    num_rows: int


class _Row(NamedTuple):
    file: _File
    number: int


_Take = dict[RowKey, _Row]


@dataclass
class Difference:
    """Of one part, between two takes."""

    rows: int = 0
    squares: float = 0.0  # The sum of each row's squared relative difference.

    @property
    def size(self) -> float:
        return math.sqrt(self.squares / self.rows)

    def add(self, a: Tensor, b: Tensor) -> None:
        """Both are `[rows, width]`."""
        a = a.double()
        b = b.double()
        sizes = (a.square() + b.square()).sum(dim=1).nan_to_num_(0, 0) / 2
        squares = (a - b).square().sum(dim=1).nan_to_num_(math.inf, math.inf)
        self.squares += float((squares / sizes).nan_to_num_(0, math.inf).sum())
        self.rows += len(a)


class PartRows:
    """Where a run keeps each row: as first computed, as computed a second time, and so on."""

    def __init__(self, run: WorkerRun) -> None:
        self.takes: list[_Take] = []
        self.names: set[str] = set()  # Of the parts that have rows.
        seen: dict[RowKey, int] = defaultdict(int)
        for made in run.passes():
            if made.parity is None:
                continue
            file = _File(run.file(made.parity), len(made.parity_rows))
            if not file.path.exists():  # The audit names it.
                continue
            self.names.update(_names_in(file.path))
            for number, key in enumerate(made.parity_rows):
                if seen[key] == len(self.takes):
                    self.takes.append({})
                self.takes[seen[key]][key] = _Row(file, number)
                seen[key] += 1


def against_the_first(a: Sequence[T], b: Sequence[T]) -> Iterator[tuple[T, T]]:
    """Pairs of takes. A first take has every row, so this compares all takes in linear time."""
    if a and b:
        yield from ((take, b[0]) for take in a)
        yield from ((a[0], take) for take in b[1:])


def differences(a: PartRows, b: PartRows) -> Iterator[dict[str, Difference]]:
    """By part, for each pair of takes."""
    for of_a, of_b in against_the_first(a.takes, b.takes):
        yield _between(of_a, of_b)


def _between(a: _Take, b: _Take) -> dict[str, Difference]:
    load = functools.lru_cache(_OPEN_FILES)(_load)
    found: dict[str, Difference] = defaultdict(Difference)
    shared = sorted((row, b[key]) for key, row in a.items() if key in b)
    for files, group in itertools.groupby(shared, lambda pair: (pair[0].file, pair[1].file)):
        rows_a, rows_b = zip(*group, strict=True)
        of_a, of_b = (load(file) for file in files)
        for name in of_a.keys() & of_b.keys():
            x = of_a[name][[row.number for row in rows_a]]
            y = of_b[name][[row.number for row in rows_b]]
            if x.shape != y.shape:
                raise InputError(
                    f"the traces come from different models: the widths of {name} differ. "
                    "If a directory holds runs of several models, name one run in it"
                )
            if name == PARITY_LOGITS:
                is_computed = ~(x.isnan().all(dim=1) | y.isnan().all(dim=1))
                x = x[is_computed]
                y = y[is_computed]
            if len(x):
                found[name].add(x, y)
    return found


def _names_in(path: Path) -> list[str]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return list(file.keys())
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _load(file: _File) -> dict[str, Tensor]:
    tensors = safetensors.torch.load_file(file.path)
    if any(x.ndim != 2 or len(x) != file.num_rows for x in tensors.values()):
        raise InputError(f"{file.path} does not match its pass")
    return tensors
