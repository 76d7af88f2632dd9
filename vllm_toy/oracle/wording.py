"""Phrases for evidence: lists of numbers, runs of keys, and which rows are wrong."""

from collections.abc import Sequence

from torch import Tensor

from vllm_toy.oracle.finding import Numbering

_MAX_SPANS = 6

_MAX_VALUES = 8


def spans(numbers: Sequence[int]) -> str:
    """Write ascending numbers as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [_span(run) for run in runs[:_MAX_SPANS]]
    if len(runs) > _MAX_SPANS:
        words.append("...")
    return ", ".join(words)


def _span(run: Sequence[int]) -> str:
    return str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}"


def numbered(noun: str, numbers: Sequence[int], plural: str | None = None) -> str:
    """Write ascending numbers as "head 2" or "heads 0-3, 7"."""
    if len(numbers) != 1:
        noun = plural or f"{noun}s"
    return f"{noun} {spans(numbers)}"


def listed_values(x: Tensor) -> str:
    """Write `x`, `[n]`, as "0.5" or "[0.5, 0.25]"."""
    words = [f"{value:.3g}" for value in x[:_MAX_VALUES].tolist()]
    if len(x) > _MAX_VALUES:
        words.append("...")
    return words[0] if len(x) == 1 else f"[{', '.join(words)}]"


def run_of_keys(first: int, end: int) -> str:
    """Write the keys from `first` up to `end` as "key 3" or "keys 3-7"."""
    if end <= first:
        return "no key"
    return f"key {first}" if end == first + 1 else f"keys {first}-{end - 1}"


def describe_wrong_rows(wrong: Tensor, rows: Tensor, numbering: Numbering) -> str:
    """Say where `wrong`, `[B, H, r]`, is set. `rows`, `[r]`, numbers its last axis."""
    places = []
    if len(wrong) > 1:
        entries = wrong.flatten(1).any(dim=1).nonzero().flatten()
        places.append(numbered("batch entry", entries.tolist(), plural="batch entries"))
    heads = wrong.any(dim=2).any(dim=0).nonzero().flatten() + numbering.head
    places.append(numbered("head", heads.tolist()))
    by_row = wrong.flatten(0, 1).any(dim=0)
    places.append(_some_rows(by_row, rows + numbering.row))
    count = f"{int(wrong.sum()):,} of {wrong.numel():,}"
    return f"Outside the budget: {count} rows, in {'; '.join(places)}."


def _some_rows(flags: Tensor, rows: Tensor) -> str:
    numbers = rows[flags].tolist()
    if len(numbers) == 1:
        return f"row {numbers[0]}"
    if flags.all():
        return "every row"
    first = int(flags.byte().argmax())
    if flags[first:].all():
        return f"every row from {numbers[0]} on"
    return f"rows {spans(numbers)}"
