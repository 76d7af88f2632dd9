"""`Problem`: the validated inputs of one attention call, and where its keys are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Numbering


def indexable(x: Tensor) -> Tensor:
    """Widen float8, which torch cannot index, to float16, which holds it exactly."""
    return x.half() if x.element_size() == 1 else x


class Tensors(NamedTuple):
    """A call's tensors as they were passed: torch or NumPy, in the spec's layout."""

    query: object
    key: object
    value: object
    output: object


class Cells(NamedTuple):
    """Some heads and query rows of one batch entry. A cell is one (head, row) pair."""

    batch: int
    heads: Tensor  # [h]
    rows: Tensor  # [r], ascending

    def of(self, x: Tensor) -> Tensor:
        """Pick `[h, r, ...]` from `[B, H, L, ...]`, as float64."""
        entry = indexable(x[self.batch])
        return entry[self.heads[:, None], self.rows].double()


# Maps cells and key indices [c] to a boolean or additive [h or 1, r, c]. A fault's mask takes this
# form so that it is only ever built for the few cells on which it is tried.
MaskFunction = Callable[[Cells, Tensor], Tensor]
# Maps scores [h, r, c], their cells and their key indices [c] to new scores.
ScoreFunction = Callable[[Tensor, Cells, Tensor], Tensor]


class KvScales(NamedTuple):
    """The factors that quantised keys and values are multiplied by, each float64 `[B, Hkv]`."""

    key: Tensor
    value: Tensor

    def of_entry(self, batch: int) -> "KvScales":
        return KvScales(self.key[batch : batch + 1], self.value[batch : batch + 1])


def dequantise(x: Tensor, scale: Tensor) -> Tensor:
    """Multiply `x`, `[B or 1, Hkv, S, D]`, by `scale`, `[B, Hkv]`, in float32 or finer."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return x.to(dtype) * scale.to(dtype)[..., None, None]


class KeysAndValues(NamedTuple):
    key: Tensor  # [1, Hkv, n, D]
    value: Tensor  # [1, Hkv, n, Dv]


@dataclass(frozen=True)
class KvStorage:
    """The keys and values of a whole packed or paged call, as one of its sequences sees them.

    A slot is `block * block_size + offset`. Packed keys are one long block, and a padded cache has
    one block for each sequence.
    """

    key: Tensor  # [blocks, block_size, Hkv, D]
    value: Tensor  # [blocks, block_size, Hkv, Dv]
    lengths: tuple[int, ...]  # The number of keys in each sequence.
    # If paged: [sequences, max_blocks] on the CPU. Entries past a length may hold anything.
    block_table: Tensor | None = None
    first_slots: tuple[int, ...] = ()  # If not: where every sequence starts.
    scales: KvScales | None = None  # [sequences, Hkv]
    sequence: int = 0  # The sequence that `slots`, `blocks` and `read` refer to.

    @property
    def block_size(self) -> int:
        return self.key.shape[1]

    @property
    def num_slots(self) -> int:
        return len(self.key) * self.block_size

    @property
    def slots(self) -> Tensor:
        """The slots of this sequence's keys, `[S]`."""
        return self.slots_of(self.sequence, self.lengths[self.sequence])

    @property
    def blocks(self) -> Tensor:
        """The blocks that hold this sequence's keys, if the call is paged."""
        return self.slots[:: self.block_size] // self.block_size

    def slots_in(self, blocks: Tensor) -> Tensor:
        return (blocks[:, None] * self.block_size + torch.arange(self.block_size)).flatten()

    def slots_of(self, sequence: int, length: int) -> Tensor:
        """The slots that `sequence` would read if it had `length` keys, as far as they exist."""
        if self.block_table is None:
            first = self.first_slots[sequence]
            return torch.arange(first, min(first + length, self.num_slots))
        num_blocks = -(-length // self.block_size)
        blocks = self.block_table[sequence, :num_blocks]
        exists = (blocks >= 0) & (blocks < len(self.key))
        blocks = blocks[exists.cumprod(0).bool()]
        return self.slots_in(blocks)[:length]

    def stored(self, slots: Tensor) -> KeysAndValues:
        """The keys and values in `slots`, `[n]`, as they are stored."""
        return KeysAndValues(self._gather(self.key, slots), self._gather(self.value, slots))

    def read(self, slots: Tensor) -> KeysAndValues:
        """The keys and values in `slots`, `[n]`, dequantised with this sequence's scales."""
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


@dataclass(frozen=True)
class Problem:
    """What one attention call should compute. Fields mean what `check_attention`'s keywords do."""

    query: Tensor  # [B, H, L, D]
    key: Tensor  # [B, Hkv, S, D]
    value: Tensor  # [B, Hkv, S, Dv]
    kv_heads: Tensor  # [H]: the key and value head of each query head
    scale: float
    numbering: Numbering
    attn_mask: Tensor | MaskFunction | None = None  # [B, H or 1, L, S]
    is_causal: bool = False
    query_offset: int = 0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]
    alibi_slopes: Tensor | None = None  # [B, H]
    seq_lens: tuple[int, ...] | None = None
    key_indices: Tensor | None = None  # [B, L, topk]
    # The keys seen after a query's own position, where that is not what `window` says.
    lookahead: int | None = None
    mask_name: str = "attn_mask"  # What the caller calls `attn_mask`.
    score_mod: ScoreFunction | None = None
    kv_scales: KvScales | None = None  # `key` and `value` already include them.
    storage: KvStorage | None = None  # Set for one sequence of a packed or paged call.

    @property
    def batch_size(self) -> int:
        return self.query.shape[0]

    @property
    def num_heads(self) -> int:
        return self.query.shape[1]

    @property
    def num_kv_heads(self) -> int:
        return self.key.shape[1]

    @property
    def num_rows(self) -> int:
        return self.query.shape[2]

    @property
    def num_keys(self) -> int:
        return self.key.shape[2]

    @property
    def head_size(self) -> int:
        return self.query.shape[3]

    @property
    def value_size(self) -> int:
        return self.value.shape[3]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch_size, self.num_heads, self.num_rows, self.value_size)

    @property
    def device(self) -> torch.device:
        return self.query.device

    def without_window(self) -> "Problem":
        return replace(self, window=None, lookahead=None)

    def unmasked(self) -> "Problem":
        """A copy with no mask, causal triangle, window or sequence boundary."""
        return replace(self.without_window(), attn_mask=None, is_causal=False, seq_lens=None)

    def tiled_kv_heads(self) -> Tensor | None:
        """`kv_heads` in the order 0, 1, 0, 1, or None unless heads are shared in groups."""
        if not 1 < self.num_kv_heads < self.num_heads:
            return None
        return torch.arange(self.num_heads) % self.num_kv_heads

    def cells(self, batch: int, rows: Tensor | None = None) -> Cells:
        """Every head of one batch entry, at `rows` or at every row."""
        if rows is None:
            rows = torch.arange(self.num_rows)
        return Cells(batch, torch.arange(self.num_heads), rows)

    def empty(self, cells: Cells, *tail: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Allocate a result `[h, r, *tail]`, to be filled chunk by chunk."""
        shape = (len(cells.heads), len(cells.rows), *tail)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sample_rows(self, count: int | None) -> Tensor:
        return sample_rows(self.seq_lens or (self.num_rows,), count)


def sample_rows(seq_lens: Sequence[int], count: int | None, seed: int = 0) -> Tensor:
    """A seeded sample of ascending rows, always with the first and last of every sequence."""
    total = sum(seq_lens)
    if count is None or count >= total:
        return torch.arange(total)
    lengths = torch.tensor([length for length in seq_lens if length])
    ends = lengths.cumsum(0)
    chosen = torch.zeros(total, dtype=torch.bool)
    chosen[ends - lengths] = True
    chosen[ends - 1] = True

    shuffled = torch.randperm(total, generator=torch.Generator().manual_seed(seed))
    others = shuffled[~chosen[shuffled]]
    num_missing = max(0, count - int(chosen.sum()))
    chosen[others[:num_missing]] = True
    return chosen.nonzero().flatten()


def evenly_spaced(total: int, count: int) -> Tensor:
    """`count` indices below `total`, evenly spaced from the first to the last."""
    return torch.linspace(0, total - 1, count).round().long()
