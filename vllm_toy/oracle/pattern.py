"""Puts into words where the errors are."""

import itertools
from collections.abc import Sequence

import torch

from vllm_toy.oracle.finding import Numbering


def spans(numbers: Sequence[int], limit: int = 6) -> str:
    """Write ascending numbers as "0-3, 7"."""
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:limit]]
    return ", ".join([*words, "..."] if len(runs) > limit else words)


def _some(noun: str, plural: str, flags: torch.Tensor, first: int = 0) -> str:
    numbers = (flags.nonzero().flatten() + first).tolist()
    return f"{noun if len(numbers) == 1 else plural} {spans(numbers)}"


def describe(wrong: torch.Tensor, rows: torch.Tensor, numbering: Numbering) -> str:
    """Describe `wrong`, `[B, H, r]`, whose last axis stands for `rows`."""
    places = [_some("head", "heads", wrong.any(dim=2).any(dim=0), numbering.head)]
    if len(wrong) > 1:
        places.insert(0, _some("batch entry", "batch entries", wrong.flatten(1).any(dim=1)))
    by_row = wrong.flatten(0, 1).any(dim=0)
    numbers, first = (rows[by_row] + numbering.row).tolist(), int(by_row.byte().argmax())
    if len(numbers) == 1:
        places.append(f"row {numbers[0]}")
    elif by_row.all():
        places.append("every row")
    elif by_row[first:].all():
        places.append(f"every row from {numbers[0]} on")
    else:
        places.append(f"rows {spans(numbers)}")
    count = f"{int(wrong.sum()):,} of {wrong.numel():,}"
    return f"Outside the budget: {count} rows, in {'; '.join(places)}."
