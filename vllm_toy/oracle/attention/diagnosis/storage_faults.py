"""Faults in where one sequence of a packed or paged call finds its keys."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.origin import Origin
from vllm_toy.oracle.attention.problem import Problem


def storage_faults(problem: Problem) -> Iterator[Fault]:
    origin = problem.origin
    if origin is None:
        return
    length = problem.num_keys
    for other_length in (length - 1, length + 1):
        yield from length_faults(problem, origin, other_length)
    for other in dict.fromkeys((origin.sequence - 1, origin.sequence + 1, 0)):
        if other == origin.sequence or not 0 <= other < len(origin.lengths):
            continue
        place = "keys" if origin.block_table is None else "row of the block table"
        condition = f"sequence {origin.sequence} reads the {place} of sequence {other}"
        yield from _misplaced(problem, origin, origin.slots_of(other, length), condition)
    if origin.block_table is not None:
        first = int(origin.block_table[origin.sequence, 0])
        slots = first * origin.block_size + torch.arange(length)
        condition = f"sequence {origin.sequence} reads block {first} and those that follow it"
        yield from _misplaced(problem, origin, slots, f"{condition}, not those of its table")


def length_faults(problem: Problem, origin: Origin, length: int) -> Iterator[Fault]:
    """That of a kernel which takes the sequence to have `length` keys, if it can have them."""
    slots = origin.slots_of(origin.sequence, length)
    if not 0 < len(slots) == length != problem.num_keys or not can_resize(problem):
        return
    condition = f"the length of sequence {origin.sequence} is {length}, not {problem.num_keys}"
    yield Fault("wrong_keys", condition, reading(problem, origin, slots))


def _misplaced(problem: Problem, origin: Origin, slots: Tensor, condition: str) -> Iterator[Fault]:
    exists = len(slots) == problem.num_keys and slots.max() < origin.num_slots
    if exists and not torch.equal(slots, origin.slots):
        yield Fault("wrong_keys", condition, reading(problem, origin, slots))


def can_resize(problem: Problem) -> bool:
    """Whether the problem also says what to do with another number of keys."""
    return problem.attn_mask is None and problem.score_mod is None and problem.key_indices is None


def reading(problem: Problem, origin: Origin, slots: Tensor) -> Problem:
    """`problem` with the keys in `slots`. Its queries keep their distance from the last key."""
    read = origin.read(slots)
    return replace(
        problem,
        key=read.key.to(problem.device),
        value=read.value.to(problem.device),
        query_offset=problem.query_offset + len(slots) - problem.num_keys,
    )
