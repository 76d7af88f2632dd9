"""Where the keys of one sequence lie among those of a packed or paged call.

A slot is `block * block_size + offset`. Packed keys are one long block, and a padded cache has
one block for each sequence.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.scales import KvScales, dequantise


class KeysAndValues(NamedTuple):
    key: Tensor  # [1, Hkv, n, D]
    value: Tensor  # [1, Hkv, n, Dv]


@dataclass(frozen=True)
class KvStorage:
    key: Tensor  # [blocks, block_size, Hkv, D]
    value: Tensor  # [blocks, block_size, Hkv, Dv]
    lengths: tuple[int, ...]  # The keys of every sequence.
    # If paged: [sequences, max_blocks] on the CPU. Entries past a length may hold anything.
    block_table: Tensor | None = None
    first_slots: tuple[int, ...] = ()  # If not: where every sequence starts.
    scales: KvScales | None = None  # [sequences, Hkv]
    sequence: int = 0  # The one that is meant.

    @property
    def block_size(self) -> int:
        return self.key.shape[1]

    @property
    def num_slots(self) -> int:
        return len(self.key) * self.block_size

    @property
    def slots(self) -> Tensor:
        """`[S]`: those of this sequence's keys."""
        return self.slots_of(self.sequence, self.lengths[self.sequence])

    @property
    def blocks(self) -> Tensor:
        """Those that hold this sequence's keys, if it is paged."""
        return self.slots[:: self.block_size] // self.block_size

    def slots_in(self, blocks: Tensor) -> Tensor:
        return (blocks[:, None] * self.block_size + torch.arange(self.block_size)).flatten()

    def slots_of(self, sequence: int, length: int) -> Tensor:
        """Those that a sequence of this length would read, as far as they exist."""
        if self.block_table is None:
            first = self.first_slots[sequence]
            return torch.arange(first, min(first + length, self.num_slots))
        num_blocks = -(-length // self.block_size)
        blocks = self.block_table[sequence, :num_blocks]
        exists = (blocks >= 0) & (blocks < len(self.key))
        blocks = blocks[exists.cumprod(0).bool()]
        return self.slots_in(blocks)[:length]

    def stored(self, slots: Tensor) -> KeysAndValues:
        """What `slots`, `[n]`, hold."""
        return KeysAndValues(self._gather(self.key, slots), self._gather(self.value, slots))

    def read(self, slots: Tensor) -> KeysAndValues:
        """What `slots`, `[n]`, stand for under this sequence's scales."""
        stored = self.stored(slots)
        if self.scales is None:
            return stored
        scales = self.scales.of_entry(self.sequence)
        return KeysAndValues(
            dequantise(stored.key, scales.key), dequantise(stored.value, scales.value)
        )

    def _gather(self, x: Tensor, slots: Tensor) -> Tensor:
        # Torch cannot index float8, and widening the whole cache would cost too much.
        bits = x.view(torch.uint8) if x.element_size() == 1 else x
        rows = bits[slots // self.block_size, slots % self.block_size].view(x.dtype)
        return rows.transpose(0, 1)[None]
