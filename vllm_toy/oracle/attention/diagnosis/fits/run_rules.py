"""Rules by which a faulty kernel may pick each row's run of keys. Each has one value to fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.fits.runs import KeyRange
from vllm_toy.oracle.attention.problem import Problem

_BLOCK_SIZES = torch.tensor([256, 128, 64, 32, 16, 8, 4])


class RowBounds(NamedTuple):
    """Each is `[r, 1]`."""

    position: Tensor
    first: Tensor  # Of the intended run.
    end: Tensor

    @classmethod
    def of(cls, problem: Problem, rows: Tensor, intended: KeyRange) -> "RowBounds":
        positions = rows + problem.query_offset
        return cls(positions[:, None], intended.first[:, None], intended.end[:, None])


class RunRule(NamedTuple):
    words: str  # With {} for the value.
    values: Tensor  # [n]: those to try, the likeliest first
    bound: Callable[
        [RowBounds, Tensor], Tensor
    ]  # The bound, [r, n], that each value gives each row.
    moves_first: bool  # Otherwise it moves the end.
    # A rule that can give a row any run says nothing unless several rows follow it.
    min_rows: int = 3
    cause: str = "wrong_keys"


def _down(x: Tensor, step: Tensor) -> Tensor:
    return x // step * step


def _up(x: Tensor, step: Tensor) -> Tensor:
    return -(-x // step) * step


def first_key_rules(problem: Problem) -> Iterator[RunRule]:
    sizes = torch.arange(1, problem.num_keys + 1)

    def rule(words: str, values: Tensor, bound: Callable[[RowBounds, Tensor], Tensor]) -> RunRule:
        return RunRule(words, values, bound, moves_first=True, min_rows=3 if values is sizes else 1)

    def chunk_start(rows: RowBounds, size: Tensor) -> Tensor:
        return _down(rows.position, size)

    if problem.window is not None:
        words = "keys are seen in chunks of {}, not in a sliding window"
        yield rule(words, torch.tensor([problem.window]), chunk_start)
    words = "the keys that a row sees start on a block of {}"
    yield rule(f"{words}, rounded down", _BLOCK_SIZES, lambda rows, n: _down(rows.first, n))
    yield rule(f"{words}, rounded up", _BLOCK_SIZES, lambda rows, n: _up(rows.first, n))
    yield rule("the window is {}", sizes, lambda rows, n: rows.position - n + 1)
    yield rule("the keys before key {} are missed", sizes, lambda rows, n: rows.first.maximum(n))
    yield rule("keys are seen in chunks of {}", sizes, chunk_start)


def last_key_rules(problem: Problem, first_wrong_position: int) -> Iterator[RunRule]:
    keys = torch.arange(problem.num_keys)
    sizes = keys + 1

    def rule(words: str, values: Tensor, bound: Callable[[RowBounds, Tensor], Tensor]) -> RunRule:
        min_rows = 1 if values is _BLOCK_SIZES else 3
        return RunRule(words, values, bound, moves_first=False, min_rows=min_rows)

    def see_ahead(rows: RowBounds, last: Tensor) -> Tensor:
        return rows.end.maximum(last + 1).where(rows.position >= first_wrong_position, rows.end)

    words = "the keys that a row sees end on a block of {}"
    yield rule(f"{words}, rounded up", _BLOCK_SIZES, lambda rows, n: _up(rows.end, n))
    yield rule(f"{words}, rounded down", _BLOCK_SIZES, lambda rows, n: _down(rows.end, n))
    yield rule("the keys from key {} on are missed", sizes, lambda rows, n: rows.end.minimum(n))

    is_triangle = problem.is_causal and problem.window is None
    shifts = torch.stack([sizes, -sizes], dim=1).flatten()
    shifted = rule("the last key of each row is off by {:+}", shifts, lambda rows, n: rows.end + n)
    yield shifted._replace(cause="causal_misaligned" if is_triangle else "wrong_keys")
    yield rule(
        "some rows see ahead to key {}, as image tokens that see each other do", keys, see_ahead
    )
