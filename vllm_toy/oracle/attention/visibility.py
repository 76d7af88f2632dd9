"""Which keys each query sees and what is added to its logits, and ways to alter both."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.problem import Cells, MaskFunction, Problem

# An additive mask at or below this hides its key. Float16's lowest number is -65504.
HIDING_BIAS = -6e4


class Masking(NamedTuple):
    """Which keys are hidden and what is added to logits. Each is `[h or 1, r, c]`, or None."""

    hidden: Tensor | None
    bias: Tensor | None


class KeyRange(NamedTuple):
    """One run of consecutive keys for each row."""

    first: Tensor  # [r]: the first key that each row sees
    end: Tensor  # [r]: one past the last

    def at(self, places: Tensor) -> "KeyRange":
        return KeyRange(self.first[places], self.end[places])

    def hold(self, keys: Tensor) -> Tensor:
        """Which of `keys`, `[c]`, each row's run holds: `[r, c]`."""
        return (keys >= self.first[:, None]) & (keys < self.end[:, None])


def _key_range(problem: Problem, rows: Tensor) -> KeyRange:
    first = torch.zeros_like(rows)
    end = torch.full_like(rows, problem.num_keys)
    if problem.seq_lens is not None:
        lengths = torch.tensor(problem.seq_lens)
        ends = lengths.cumsum(0)
        sequence = torch.bucketize(rows, ends, right=True)
        end = ends[sequence]
        first = end - lengths[sequence]
    position = rows + problem.query_offset
    if problem.is_causal:
        end = end.minimum(position + 1)
    if problem.window is not None:
        first = first.maximum(position - problem.window + 1)
    if problem.lookahead is not None:
        end = end.minimum(position + problem.lookahead + 1)
    elif problem.window is not None:
        end = end.minimum(position + problem.window)
    return KeyRange(first, end)


def keys_per_row(problem: Problem) -> int:
    """An upper bound on the keys that one query sees."""
    bounds = [problem.num_keys]
    if problem.seq_lens is not None:
        bounds.append(max(problem.seq_lens))
    if problem.window is not None:
        bounds.append(problem.window + (problem.lookahead or problem.window))
    if problem.key_indices is not None:
        bounds.append(problem.key_indices.shape[-1])
    return max(1, min(bounds))


def candidate_keys(problem: Problem, cells: Cells) -> Tensor:
    """Ascending key indices, at least one, that include every key which these rows see."""
    if problem.key_indices is not None:
        keys = problem.key_indices[cells.batch, cells.rows].unique()
        keys = keys[keys >= 0]
    else:
        allowed = _key_range(problem, cells.rows)
        first = int(allowed.first.min())
        end = int(allowed.end.max())
        keys = torch.arange(first, max(first, end))
    return keys if len(keys) else torch.zeros(1, dtype=torch.long)


def mask_of(problem: Problem, cells: Cells, keys: Tensor) -> Tensor | None:
    """`attn_mask` for these cells and keys, `[h or 1, r, c]`."""
    mask = problem.attn_mask
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        return mask(cells, keys)
    return _part_of(mask, cells, keys)


def narrowed(mask: Tensor, attends: MaskFunction) -> MaskFunction:
    """Combine `mask`, `[B, H or 1, L, S]`, with the boolean `attends`. Either can hide a key."""

    def both(cells: Cells, keys: Tensor) -> Tensor:
        hiding = False if mask.dtype == torch.bool else -torch.inf
        return _part_of(mask, cells, keys).where(attends(cells, keys), hiding)

    return both


def _part_of(mask: Tensor, cells: Cells, keys: Tensor) -> Tensor:
    heads = cells.heads if mask.shape[1] > 1 else torch.zeros(1, dtype=torch.long)
    return mask[cells.batch][heads[:, None, None], cells.rows[:, None], keys]


def _times_gathered(picks: Tensor, keys: Tensor) -> Tensor:
    """How often each row of `picks`, `[r, topk]`, names each of `keys`: `[r, c]` float64."""
    counts = torch.zeros(len(picks), len(keys), dtype=torch.float64)
    return counts.scatter_add_(1, torch.searchsorted(keys, picks), (picks >= 0).double())


def hidden_and_bias(problem: Problem, cells: Cells, keys: Tensor) -> Masking:
    """Apply all masks and biases of the problem to these cells and ascending `keys`, `[c]`."""
    device = problem.device
    hidden = []
    biases = []

    allowed = _key_range(problem, cells.rows)
    if allowed.first.max() > keys[0] or allowed.end.min() <= keys[-1]:
        outside = (keys < allowed.first[:, None]) | (keys >= allowed.end[:, None])
        hidden.append(outside[None].to(device))

    if problem.key_indices is not None:
        counts = _times_gathered(problem.key_indices[cells.batch, cells.rows], keys)
        hidden.append((counts == 0)[None].to(device))
        # A key that is gathered n times weighs n times as much.
        biases.append(counts.clamp_(min=1).log_()[None].to(device))

    mask = mask_of(problem, cells, keys)
    if mask is not None and mask.dtype == torch.bool:
        hidden.append(~mask)
    elif mask is not None:
        hiding = mask <= HIDING_BIAS
        hidden.append(hiding)
        biases.append(mask.double().masked_fill(hiding, 0))

    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes[cells.batch, cells.heads, None, None]
        distance = (cells.rows[:, None] + problem.query_offset - keys).abs().to(device)
        biases.append(-slopes * distance)

    return Masking(
        hidden=functools.reduce(torch.logical_or, hidden) if hidden else None,
        bias=functools.reduce(torch.add, biases) if biases else None,
    )


def with_bias(problem: Problem, bias: MaskFunction) -> Problem:
    """A copy of `problem` with `bias` added to its logits. Minus infinity hides a key."""

    def mask(cells: Cells, keys: Tensor) -> Tensor:
        return given_bias(problem, cells, keys) + bias(cells, keys).to(problem.device)

    return replace(problem, attn_mask=mask)


def given_bias(problem: Problem, cells: Cells, keys: Tensor) -> Tensor:
    """`attn_mask` in additive form, `[h or 1, r, c]` float64."""
    given = mask_of(problem, cells, keys)
    if given is None:
        shape = (1, len(cells.rows), len(keys))
        return torch.zeros(shape, dtype=torch.float64, device=problem.device)
    return given.double().log() if given.dtype == torch.bool else given.double()


def with_run_weighted(problem: Problem, first: int, end: int, weight: float) -> Problem:
    """A copy of `problem` in which the keys from `first` up to `end` count `weight` times."""

    def bias(cells: Cells, keys: Tensor) -> Tensor:
        weights = torch.ones(len(keys), dtype=torch.float64)
        weights[(keys >= first) & (keys < end)] = weight
        return weights.log()

    return with_bias(problem, bias)
