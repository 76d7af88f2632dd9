"""Splits a packed or paged call into one plain call for each sequence.

With `cu_seqlens_q = [0, 3, 4]` and `cache_seqlens = [10, 7]`, query rows 0 to 2 stand on keys 7
to 9 of sequence 0, and row 3 on key 6 of sequence 1.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_float_tensor, to_bhld
from vllm_toy.oracle.attention.call import (
    AttentionCall,
    build_call,
    kv_scales,
    per_head,
    require_matching_shapes,
)
from vllm_toy.oracle.attention.problem import KvStorage
from vllm_toy.oracle.attention.spec import END, RAGGED_KEYWORDS, AttentionSpec

# These keywords index the keys or rows of one plain call, so a ragged call refuses them.
_PLAIN_ONLY = (
    "attn_mask",
    "seq_lens",
    "key_indices",
    "compressed_key",
    "compressed_value",
    "inverse_rope",
    "cached_key",
    "cached_value",
)


class QuerySpan(NamedTuple):
    """Where the queries of a sequence lie in `[B, H, L, ...]`."""

    batch: int
    first_row: int
    num_rows: int

    def of(self, x: Tensor) -> Tensor:
        """Slice this sequence's rows from `x`, `[B, H, L, ...]`."""
        return x[self.batch : self.batch + 1].narrow(2, self.first_row, self.num_rows)

    def own_rows(self, rows: Tensor) -> Tensor:
        """The ascending `rows` that lie in this span, counted from its first row."""
        bounds = torch.tensor([self.first_row, self.first_row + self.num_rows])
        start, end = torch.searchsorted(rows, bounds).tolist()
        return rows[start:end] - self.first_row


class RaggedSequence(NamedTuple):
    """One sequence of a packed or paged call, as a plain call."""

    number: int
    place: QuerySpan
    num_keys: int
    call: AttentionCall  # Its rows and keys count from its own first.


@dataclass(frozen=True)
class RaggedCall:
    """A validated packed or paged call."""

    query: Tensor  # [B, H, L, D], with B = 1 if packed
    places: tuple[QuerySpan, ...]
    storage: KvStorage
    alibi_slopes: Tensor | None  # [sequences, H]
    spec: AttentionSpec
    layout: str

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.storage.value.shape[3])

    @property
    def row_runs(self) -> list[int]:
        """The lengths of the sequences along the axis of rows."""
        return [place.num_rows for place in self.places if place.batch == 0]

    def sequences(self, rows: Tensor) -> Iterator[RaggedSequence]:
        """Yield the sequences that have any of the ascending `rows`, gathering each one's keys."""
        for number, place in enumerate(self.places):
            if len(place.own_rows(rows)):
                num_keys = self.storage.lengths[number]
                yield RaggedSequence(number, place, num_keys, self._call(number, place))

    def _call(self, number: int, place: QuerySpan) -> AttentionCall:
        storage = replace(self.storage, sequence=number)
        scales = None if storage.scales is None else storage.scales.of_entry(number)
        spec = replace(
            self.spec,
            layout="BHLD",
            query_offset=END if self.spec.query_offset is None else self.spec.query_offset,
            alibi_slopes=None if self.alibi_slopes is None else self.alibi_slopes[number],
            k_scale=None if scales is None else scales.key,
            v_scale=None if scales is None else scales.value,
        )
        key, value = storage.stored(storage.slots)
        if not storage.lengths[number]:  # One hidden key, so that its rows count as seeing none.
            key = key.new_zeros(1, key.shape[1], 1, key.shape[3])
            value = value.new_zeros(1, value.shape[1], 1, value.shape[3])
            spec = replace(spec, attn_mask=torch.tensor([False]))
        return build_call(place.of(self.query), key, value, spec, storage=storage)


def build_ragged_call(query: object, key: object, value: object, spec: AttentionSpec) -> RaggedCall:
    """Validate torch or NumPy tensors against a packed or paged spec, and build their call.

    Without a stated layout, four axes are `BLHD` as in FlashAttention, unless only `BHLD` fits.
    """
    _refuse_plain_keywords(spec)
    q = as_float_tensor("query", query)
    k = as_float_tensor("key", key).to(q.device)
    v = as_float_tensor("value", value).to(q.device)
    if spec.layout is not None or q.ndim == 3:
        return _build(q, k, v, spec, spec.layout or "NHD")
    try:
        return _build(q, k, v, spec, "BLHD")
    except InputError as as_blhd:
        try:
            return _build(q, k, v, spec, "BHLD")
        except InputError:
            raise as_blhd from None


def _refuse_plain_keywords(spec: AttentionSpec) -> None:
    ragged = next(name for name in RAGGED_KEYWORDS if getattr(spec, name) is not None)
    for name in _PLAIN_ONLY:
        if getattr(spec, name) is not None:
            hint = "; a mask_mod function can" if name == "attn_mask" else ""
            raise InputError(f"{name} cannot be combined with {ragged}{hint}")
    if spec.mask_mod is not None and not callable(spec.mask_mod):
        raise InputError(f"a BlockMask cannot be combined with {ragged}; its mask_mod can")


def _build(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, layout: str) -> RaggedCall:
    given = {"query": q, "key": k, "value": v}
    q = to_bhld("query", q, layout)
    k = _as_blocks("key", k, spec, layout)
    v = _as_blocks("value", v, spec, layout)
    if k.shape[:3] != v.shape[:3]:
        raise InputError(
            f"key and value may differ in their last axis alone, but are "
            f"{list(given['key'].shape)} and {list(given['value'].shape)}"
        )
    require_matching_shapes(q, k[:1].transpose(1, 2), v[:1].transpose(1, 2), given, layout, spec)

    places = _places(q, spec, layout)
    storage = _storage(k, v, spec, places)
    scales = kv_scales(spec, len(places), k.shape[2], q.device)
    slopes = per_head("alibi_slopes", spec.alibi_slopes, (len(places), q.shape[1]), q.device)
    return RaggedCall(q, places, replace(storage, scales=scales), slopes, spec, layout)


def _as_blocks(name: str, x: Tensor, spec: AttentionSpec, layout: str) -> Tensor:
    """View keys or values as `[blocks, block_size, Hkv, D]`."""
    if spec.block_table is None:
        is_padded = spec.cu_seqlens_k is None and layout == "NHD" and x.ndim == 4
        return x if is_padded else to_bhld(name, x, layout).transpose(1, 2)
    if x.ndim != 4 or not x.shape[0] or not x.shape[1]:
        raise InputError(
            f"with block_table, {name} must be [blocks, block_size, kv_heads, D], "
            f"not {list(x.shape)}"
        )
    return x


def _offsets(name: str, offsets: Tensor, total: int | None = None) -> list[int]:
    if offsets.ndim != 1 or len(offsets) < 2:
        raise InputError(f"{name} must be [sequences + 1], not {list(offsets.shape)}")
    numbers: list[int] = offsets.tolist()
    if numbers[0] != 0 or numbers != sorted(numbers):
        raise InputError(f"{name} must be offsets, not lengths: they start at 0 and never fall")
    if total is not None and numbers[-1] != total:
        raise InputError(f"{name} ends at {numbers[-1]}, but there are {total} packed rows")
    return numbers


def _differences(offsets: list[int]) -> tuple[int, ...]:
    return tuple(end - start for start, end in itertools.pairwise(offsets))


def _places(query: Tensor, spec: AttentionSpec, layout: str) -> tuple[QuerySpan, ...]:
    batch, _, num_rows, _ = query.shape
    if spec.cu_seqlens_q is not None:
        if batch != 1:
            raise InputError(f"with cu_seqlens_q, query must be packed, not a batch of {batch}")
        offsets = _offsets("cu_seqlens_q", spec.cu_seqlens_q, num_rows)
        return tuple(QuerySpan(0, start, end - start) for start, end in itertools.pairwise(offsets))
    if spec.block_table is None and spec.cache_seqlens is None:
        raise InputError("cu_seqlens_k needs cu_seqlens_q")
    if layout == "NHD":
        return tuple(QuerySpan(0, row, 1) for row in range(num_rows))
    return tuple(QuerySpan(entry, 0, num_rows) for entry in range(batch))


def _key_lengths(spec: AttentionSpec, num_sequences: int) -> tuple[int, ...]:
    if spec.cu_seqlens_k is not None and spec.cache_seqlens is not None:
        raise InputError("give the keys' lengths as cu_seqlens_k or as cache_seqlens, not both")
    if spec.cu_seqlens_k is not None:
        name = "cu_seqlens_k"
        lengths = _differences(_offsets(name, spec.cu_seqlens_k))
    elif spec.cache_seqlens is not None:
        name = "cache_seqlens"
        given = spec.cache_seqlens.long()
        if given.ndim > 1 or (given < 0).any():
            raise InputError("cache_seqlens must be one length for each sequence, or one for all")
        lengths = tuple((given if given.ndim else given.expand(num_sequences)).tolist())
    elif spec.block_table is not None:
        raise InputError("block_table needs cache_seqlens")
    else:
        raise InputError("cu_seqlens_q needs cu_seqlens_k, or block_table and cache_seqlens")
    if len(lengths) != num_sequences:
        hint = "; packed queries need cu_seqlens_q" if spec.cu_seqlens_q is None else ""
        raise InputError(
            f"{name} describes {len(lengths)} sequences, but the queries {num_sequences}{hint}"
        )
    return lengths


def _storage(
    key: Tensor, value: Tensor, spec: AttentionSpec, places: tuple[QuerySpan, ...]
) -> KvStorage:
    lengths = _key_lengths(spec, len(places))
    num_blocks, block_size = key.shape[:2]
    if spec.block_table is not None:
        table = _block_table(spec.block_table, key, lengths, _first_seen(spec, places, lengths))
        return KvStorage(key, value, lengths, block_table=table)
    if spec.cu_seqlens_k is not None:
        if num_blocks != 1:
            raise InputError(f"with cu_seqlens_k, key must be packed, not a batch of {num_blocks}")
        offsets = _offsets("cu_seqlens_k", spec.cu_seqlens_k, block_size)
        return KvStorage(key, value, lengths, first_slots=tuple(offsets[:-1]))
    if num_blocks != len(places) or max(lengths, default=0) > block_size:
        raise InputError(
            f"without block_table, key must hold {len(places)} sequences of up to "
            f"{max(lengths, default=0)} keys, not {num_blocks} of {block_size}"
        )
    first_slots = tuple(entry * block_size for entry in range(num_blocks))
    return KvStorage(key, value, lengths, first_slots=first_slots)


def _first_seen(
    spec: AttentionSpec, places: tuple[QuerySpan, ...], lengths: tuple[int, ...]
) -> Tensor:
    """The first key that the window lets each sequence see, `[sequences]`."""
    window = spec.band.window
    if window is None:
        return torch.zeros(len(places), dtype=torch.long)
    if isinstance(spec.query_offset, int):
        return torch.full((len(places),), spec.query_offset - window + 1)
    num_rows = torch.tensor([place.num_rows for place in places])
    return torch.tensor(lengths) - num_rows - window + 1


def _block_table(
    table: Tensor, key: Tensor, lengths: tuple[int, ...], first_seen: Tensor
) -> Tensor:
    """Validate the block table. Missing entries for blocks behind the window become 0."""
    num_blocks, block_size = key.shape[:2]
    if table.ndim != 2 or len(table) != len(lengths):
        raise InputError(
            f"block_table must be [sequences, max_blocks] with {len(lengths)} sequences, "
            f"not {list(table.shape)}"
        )
    longest = max(lengths, default=0)
    if longest > table.shape[1] * block_size:
        raise InputError(
            f"sequence {lengths.index(longest)} has {longest} keys, but block_table has room for "
            f"{table.shape[1]} blocks of {block_size}"
        )
    table = table.long().cpu()
    first_key = torch.arange(table.shape[1]) * block_size
    is_used = first_key < torch.tensor(lengths)[:, None]
    # A server frees the blocks that have left the window.
    is_freed = first_key + block_size <= first_seen[:, None]
    is_missing = (table < 0) | (table >= num_blocks)
    faults = (is_missing & is_used & ~is_freed).nonzero().tolist()
    if faults:
        sequence, entry = faults[0]
        raise InputError(
            f"block_table[{sequence}, {entry}] is {int(table[sequence, entry])}, but that "
            f"sequence needs it to be one of the cache's {num_blocks} blocks"
        )
    return table.masked_fill(is_missing & is_freed, 0)
