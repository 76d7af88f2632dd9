"""Fits the length that a packed or paged sequence was given, and the blocks that it read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.candidates import can_resize, length_faults, with_slots
from vllm_toy.oracle.attention.diagnosis.fit_keys import TIE, fit_runs, intended_runs
from vllm_toy.oracle.attention.diagnosis.fitting import FitSample, KeySums, KeyTerms
from vllm_toy.oracle.attention.problem import KvStorage, Problem
from vllm_toy.oracle.attention.visibility import KeyRange
from vllm_toy.oracle.causes import Fault

_HEADS = 4
# How far before and after a sequence's own slots its run of keys is looked for.
_REACH = 2**14
# Slots whose blocks are tried at once, and in all.
_SLOTS_AT_ONCE = 2**13
_MAX_SLOTS = 2**17
_MAX_WRONG_BLOCKS = 4


def _last_wrong_row(sample: FitSample) -> FitSample:
    """The last row outside its budget, which sees the most keys."""
    place = (sample.excess > 1).any(dim=0).nonzero()[-1].cpu()
    return sample.at(torch.arange(len(sample.cells.heads)), place).thinned(_HEADS, 1)


def fit_extent(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit where in its storage the sequence starts and ends."""
    problem = sample.problem
    storage = problem.storage
    if storage is None or not can_resize(problem):
        return
    onward = storage.slots_of(storage.sequence, problem.num_keys + _REACH)
    own_start = int(onward[0])
    num_before = 0 if storage.block_table is not None else min(own_start, _REACH)
    slots = torch.cat([torch.arange(own_start - num_before, own_start), onward])

    row = _last_wrong_row(sample)
    own = intended_runs(problem, row.cells)
    intended = KeyRange(own.first + num_before, own.end + num_before)
    around = with_slots(problem, storage, slots).unmasked()
    around = replace(around, query_offset=problem.query_offset + num_before)
    seen = fit_runs(KeyTerms.of(row, around), intended).runs

    length = problem.num_keys + int(seen.end - intended.end)
    for fault in length_faults(problem, storage, length):
        yield fault._replace(min_cells=None, num_fitted=1)
    if storage.block_table is None:
        yield from _moved(problem, storage, slots[int(seen.first) : num_before + length])


def _moved(problem: Problem, storage: KvStorage, slots: Tensor) -> Iterator[Fault[Problem]]:
    """The fault of reading these consecutive `slots` of packed keys."""
    own = storage.slots
    if not len(slots) or slots[0] == own[0]:
        return
    spans_others = slots[0] == 0 and slots[-1] >= own[-1]
    condition = (
        f"sequence {storage.sequence} reads the packed keys {int(slots[0])}-{int(slots[-1])}, "
        f"not {int(own[0])}-{int(own[-1])}"
    )
    cause = "mask_dropped" if spans_others else "wrong_keys"
    yield Fault(cause, condition, with_slots(problem, storage, slots), min_cells=None, num_fitted=2)


class _BlockSwap(NamedTuple):
    misfit: float
    entry: int  # In the sequence's row of the block table.
    block: int


def fit_blocks(sample: FitSample) -> Iterator[Fault[Problem]]:
    """Fit wrong entries of the block table, greedily replacing one at a time."""
    problem = sample.problem
    storage = problem.storage
    if storage is None or storage.block_table is None:
        return
    row = _last_wrong_row(sample)
    size = storage.block_size
    intended = storage.blocks
    table = intended.clone()
    faulty = problem
    misfit = float(row.excess.square().log1p().sum())
    for _ in range(_MAX_WRONG_BLOCKS):
        swap = _best_swap(row, faulty, storage)
        if not swap.misfit < misfit - TIE or table[swap.entry] == swap.block:
            return
        misfit = swap.misfit
        table[swap.entry] = swap.block
        faulty = with_slots(problem, storage, storage.slots_in(table)[: problem.num_keys])

        entries = (table != intended).nonzero().flatten().tolist()
        swaps = [
            f"block {int(table[entry])}, not block {int(intended[entry])}, for keys "
            f"{entry * size}-{min((entry + 1) * size, problem.num_keys) - 1}"
            for entry in entries
        ]
        condition = f"sequence {storage.sequence} reads {', and '.join(swaps)}"
        yield Fault("wrong_keys", condition, faulty, min_cells=None, num_fitted=len(entries))


def _by_block(x: Tensor, size: int) -> Tensor:
    """Reshape `[h, 1, S, ...]` to `[h, blocks, size, ...]`, padded with zeros."""
    padding = [0, 0] * (x.ndim - 3) + [0, -x.shape[2] % size]
    return F.pad(x, padding)[:, 0].unflatten(1, (-1, size))


def _blocks_to_try(storage: KvStorage) -> Tensor:
    """The cache's blocks, up to a limit: first those near this sequence's, then the table's."""
    assert storage.block_table is not None
    num_blocks = len(storage.key)
    own = storage.blocks
    preference = torch.zeros(num_blocks)
    preference[storage.block_table.clamp(0, num_blocks - 1)] = 1
    preference[torch.cat([own - 1, own, own + 1, own.new_zeros(1)]).clamp(0, num_blocks - 1)] = 2
    order = preference.argsort(descending=True, stable=True)
    return order[: max(1, _MAX_SLOTS // storage.block_size)]


def _best_swap(row: FitSample, problem: Problem, storage: KvStorage) -> _BlockSwap:
    """Try every block in every entry. ALiBi and other biases are left out of the search."""
    size = storage.block_size
    problem = replace(problem, alibi_slopes=None, score_mod=None)
    own = KeyTerms.of(row, problem, in_full=True)
    by_entry = KeySums(
        _by_block(own.keys.weight, size).sum(2)[:, None],
        _by_block(own.keys.pull, size).sum(2)[:, None],
    )
    without_entry = own.keys.total().plus(own.sink).plus(by_entry, -1)
    # Entries differ in which of their slots the row sees, but there are few such patterns.
    is_seen = _by_block(own.logits.isfinite().double(), size).amax(dim=0)
    patterns, pattern_of = is_seen.unique(dim=0, return_inverse=True)

    best = _BlockSwap(torch.inf, 0, 0)
    for blocks in _blocks_to_try(storage).split(max(1, _SLOTS_AT_ONCE // size)):
        stored = with_slots(problem, storage, storage.slots_in(blocks))
        stored = replace(stored.unmasked(), key_indices=None)
        other = KeyTerms.of(row, stored, in_full=True, top=own.top)
        for index, pattern in enumerate(patterns):
            entries = (pattern_of == index).nonzero().flatten()
            weight = _by_block(other.keys.weight, size) @ pattern  # [h, blocks]
            pull = pattern @ _by_block(other.keys.pull, size)  # [h, blocks, Dv]
            total = without_entry.weight[:, 0, entries, None] + weight[:, None]
            error = torch.cdist(without_entry.pull[:, 0, entries], -pull) / total.abs()
            misfit = own.misfit_of(error.flatten(1)[:, None])[0]
            place, block = divmod(int(misfit.argmin()), len(blocks))
            best = min(
                best, _BlockSwap(float(misfit.min()), int(entries[place]), int(blocks[block]))
            )
    return best
