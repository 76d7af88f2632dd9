"""Faults in where one sequence of a packed or paged call finds its keys."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.origin import KvStorage
from vllm_toy.oracle.attention.problem import Problem


def storage_faults(problem: Problem) -> Iterator[Fault]:
    storage = problem.storage
    if storage is None:
        return
    length = problem.num_keys
    for other_length in (length - 1, length + 1):
        yield from length_faults(problem, storage, other_length)
    for other in dict.fromkeys((storage.sequence - 1, storage.sequence + 1, 0)):
        if other == storage.sequence or not 0 <= other < len(storage.lengths):
            continue
        place = "keys" if storage.block_table is None else "row of the block table"
        condition = f"sequence {storage.sequence} reads the {place} of sequence {other}"
        yield from _misplaced(problem, storage, storage.slots_of(other, length), condition)
    if storage.block_table is not None:
        first = int(storage.block_table[storage.sequence, 0])
        slots = first * storage.block_size + torch.arange(length)
        condition = f"sequence {storage.sequence} reads block {first} and those that follow it"
        yield from _misplaced(problem, storage, slots, f"{condition}, not those of its table")


def length_faults(problem: Problem, storage: KvStorage, length: int) -> Iterator[Fault]:
    """That of a kernel which takes the sequence to have `length` keys, if it can have them."""
    slots = storage.slots_of(storage.sequence, length)
    if not 0 < len(slots) == length != problem.num_keys or not can_resize(problem):
        return
    condition = f"the length of sequence {storage.sequence} is {length}, not {problem.num_keys}"
    yield Fault("wrong_keys", condition, with_slots(problem, storage, slots))


def _misplaced(
    problem: Problem, storage: KvStorage, slots: Tensor, condition: str
) -> Iterator[Fault]:
    exists = len(slots) == problem.num_keys and slots.max() < storage.num_slots
    if exists and not torch.equal(slots, storage.slots):
        yield Fault("wrong_keys", condition, with_slots(problem, storage, slots))


def can_resize(problem: Problem) -> bool:
    """Whether the problem also says what to do with another number of keys."""
    return problem.attn_mask is None and problem.score_mod is None and problem.key_indices is None


def with_slots(problem: Problem, storage: KvStorage, slots: Tensor) -> Problem:
    """`problem` with the keys in `slots`. Its queries keep their distance from the last key."""
    read = storage.read(slots)
    return replace(
        problem,
        key=read.key.to(problem.device),
        value=read.value.to(problem.device),
        query_offset=problem.query_offset + len(slots) - problem.num_keys,
    )
