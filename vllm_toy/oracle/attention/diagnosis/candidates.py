"""The known faults that need no fitting, each as the problem that a faulty kernel would solve."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention import visibility
from vllm_toy.oracle.attention.call import CacheContents, ListedKeys
from vllm_toy.oracle.attention.problem import Cells, KvScales, KvStorage, MaskFunction, Problem
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.wording import listed_values, spans

# A lookahead of this many keys or more stands for none.
_UNLIMITED_LOOKAHEAD = 2**31


def candidates(problem: Problem, cells: Cells) -> Iterator[Fault[Problem]]:
    """Yield every known fault that applies. Of two with the same output, the first is clearer."""
    yield from storage_faults(problem)
    yield from mask_faults(problem, cells.batch)
    yield from scale_faults(problem, cells)
    tiled = problem.tiled_kv_heads()
    if tiled is not None:
        used = _first_heads(problem, tiled)
        meant = _first_heads(problem, problem.kv_heads)
        condition = f"query heads use KV heads [{used}, ...], not [{meant}, ...]"
        yield Fault("gqa_order", condition, replace(problem, kv_heads=tiled))
    if problem.softcap is not None:
        condition = f"the softcap of {problem.softcap:g} is ignored"
        yield Fault("softcap_dropped", condition, replace(problem, softcap=None), min_cells=4)
    if problem.sinks is not None:
        condition = "the sinks are ignored"
        yield Fault("sinks_dropped", condition, replace(problem, sinks=None), min_cells=4)
    if problem.alibi_slopes is not None:
        condition = "ALiBi is ignored"
        yield Fault("alibi_dropped", condition, replace(problem, alibi_slopes=None), min_cells=4)
    if problem.score_mod is not None:
        condition = "score_mod is ignored"
        yield Fault("score_mod_dropped", condition, replace(problem, score_mod=None), min_cells=4)


def _first_heads(problem: Problem, kv_heads: Tensor) -> str:
    numbers = kv_heads[:8] + problem.numbering.kv_head
    return ", ".join(map(str, numbers.tolist()))


def storage_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    """Faults in where one sequence of a packed or paged call finds its keys."""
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


def length_faults(problem: Problem, storage: KvStorage, length: int) -> Iterator[Fault[Problem]]:
    """The fault of taking the sequence to have `length` keys, if its storage has that many."""
    slots = storage.slots_of(storage.sequence, length)
    if not 0 < len(slots) == length != problem.num_keys or not can_resize(problem):
        return
    condition = f"the length of sequence {storage.sequence} is {length}, not {problem.num_keys}"
    yield Fault("wrong_keys", condition, with_slots(problem, storage, slots))


def _misplaced(
    problem: Problem, storage: KvStorage, slots: Tensor, condition: str
) -> Iterator[Fault[Problem]]:
    exists = len(slots) == problem.num_keys and slots.max() < storage.num_slots
    if exists and not torch.equal(slots, storage.slots):
        yield Fault("wrong_keys", condition, with_slots(problem, storage, slots))


def can_resize(problem: Problem) -> bool:
    """Whether the problem stays well defined with another number of keys."""
    return problem.attn_mask is None and problem.score_mod is None and problem.key_indices is None


def with_slots(problem: Problem, storage: KvStorage, slots: Tensor) -> Problem:
    """A copy of `problem` that reads `slots`. Its queries keep their distance from the last key."""
    read = storage.read(slots)
    return replace(
        problem,
        key=read.key.to(problem.device),
        value=read.value.to(problem.device),
        query_offset=problem.query_offset + len(slots) - problem.num_keys,
    )


def mask_faults(problem: Problem, batch: int) -> Iterator[Fault[Problem]]:
    """Faults in which keys a query sees: the window, the mask and the causal triangle."""
    as_band = _as_causal_band(problem, batch)
    if as_band is not None:
        yield from _window_faults(as_band)
    yield from _window_faults(problem)
    yield from _packing_faults(problem)
    yield from _given_mask_faults(problem)
    yield from _whole_mask_faults(problem)
    if as_band is not None:
        yield from _causal_faults(as_band)
        condition = "only the mask's causal part is applied"
        yield Fault("mask_dropped", condition, replace(as_band, attn_mask=None))
    yield from _causal_faults(problem)


def _as_causal_band(problem: Problem, batch: int) -> Problem | None:
    """Restate a mask as a causal flag, a window and key padding, if it amounts to those."""
    mask = problem.attn_mask
    has_band = problem.is_causal or problem.window or problem.lookahead is not None
    if not isinstance(mask, Tensor) or has_band or mask.stride(2) == 0:
        return None
    plane = mask[batch, 0]
    visible = plane if plane.dtype == torch.bool else plane > visibility.HIDING_BIAS
    visible = visible.cpu()  # [L, S]
    rows = visible.any(dim=1).nonzero().flatten()
    if not len(rows):
        return None

    first_key = visible.byte().argmax(dim=1)[rows]
    last_key = problem.num_keys - 1 - visible.flip(1).byte().argmax(dim=1)[rows]
    lowest_diagonal = int((first_key - rows).min())
    highest_diagonal = int((last_key - rows).max())
    unpadded = visible.any(dim=0)
    triangle = unpadded.expand_as(visible).tril(highest_diagonal)
    if torch.equal(visible, triangle):
        window = None
    elif torch.equal(visible, triangle.triu(lowest_diagonal)):
        window = highest_diagonal - lowest_diagonal + 1
        # Keys that precede every window are hidden by the window, not by padding.
        unpadded = unpadded | (torch.arange(problem.num_keys) < lowest_diagonal)
    else:
        return None
    key_mask = None if unpadded.all() else unpadded.to(mask.device).expand_as(mask[:, :1])
    return replace(
        problem, attn_mask=key_mask, is_causal=True, query_offset=highest_diagonal, window=window
    )


def _window_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    window = problem.window
    if window is None and problem.lookahead is None:
        return
    is_pair = problem.lookahead is not None
    if window is not None and not is_pair:
        for size in (window + 1, window - 1):
            condition = f"the window is {size}, not {window}"
            if problem.is_causal and size > 0:
                condition += f" (as a pair, ({size - 1}, 0), not ({window - 1}, 0))"
            yield Fault("window_off_by_one", condition, replace(problem, window=size))
    if is_pair or not problem.is_causal:
        yield from _window_pair_faults(problem)
    condition = f"the window of {_as_pair(problem) if is_pair else window} is ignored"
    yield Fault("window_dropped", condition, problem.without_window())


def _as_pair(problem: Problem) -> tuple[int, int]:
    """The keys that the window shows to the left and to the right; -1 is no limit."""
    left = -1 if problem.window is None else problem.window - 1
    if problem.lookahead is None:
        return left, left
    return left, problem.lookahead if problem.lookahead < _UNLIMITED_LOOKAHEAD else -1


def _window_pair_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    left, right = _as_pair(problem)
    for step in (1, -1):
        lefts = (left, left + step) if left >= 0 and left + step >= 0 else (left,)
        rights = (right, right + step) if right >= 0 and right + step >= 0 else (right,)
        for pair in itertools.product(lefts, rights):
            if pair != (left, right):
                condition = f"the window is {pair}, not {(left, right)}"
                window = None if pair[0] < 0 else pair[0] + 1
                lookahead = _UNLIMITED_LOOKAHEAD if pair[1] < 0 else pair[1]
                faulty = replace(problem, window=window, lookahead=lookahead)
                yield Fault("window_off_by_one", condition, faulty)


def _causal_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    offset = problem.query_offset
    at_end = problem.num_keys - problem.num_rows
    if not problem.is_causal:
        condition = "a causal mask is applied, which was not asked for"
        for shift in dict.fromkeys((offset, at_end, 0)):
            causal = replace(problem, is_causal=True, query_offset=shift)
            yield Fault("causal_spurious", condition, causal)
        return

    dropped = replace(problem, is_causal=False)
    yield Fault("causal_dropped", "there is no causal mask", dropped)
    if problem.window:
        condition = "there is no causal mask and no window"
        yield Fault("causal_dropped", condition, dropped.without_window())
    for shift in dict.fromkeys((0, at_end, offset - 1, offset + 1)):
        if shift == offset:
            continue
        condition = f"the first query stands at position {shift}, not {offset}"
        if shift == 0:
            condition += " (a top-left triangle)"
        yield Fault("causal_misaligned", condition, replace(problem, query_offset=shift))


def _packing_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    if problem.seq_lens is not None:
        condition = "the packed sequences see each other"
        yield Fault("mask_dropped", condition, replace(problem, seq_lens=None))
    if problem.key_indices is not None:
        dense = replace(problem, key_indices=None)
        yield Fault("mask_dropped", "key_indices is ignored", dense)
        if not problem.is_causal:
            condition = "plain causal attention replaces key_indices"
            yield Fault("mask_dropped", condition, replace(dense, is_causal=True))


def _given_mask_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    if problem.attn_mask is None:
        return

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        mask = visibility.mask_of(problem, cells, keys)
        assert mask is not None
        return mask if mask.dtype == torch.bool else mask == 0

    unmasked = replace(problem, attn_mask=None)
    yield Fault("mask_dropped", f"{problem.mask_name} is ignored", unmasked)
    yield from _misread(unmasked, attends, problem.mask_name)


def _whole_mask_faults(problem: Problem) -> Iterator[Fault[Problem]]:
    """Faults of a kernel that builds one mask from everything that hides a key."""
    if not (problem.is_causal or problem.window or problem.seq_lens):
        return
    dense = replace(problem, key_indices=None)

    def attends(cells: Cells, keys: Tensor) -> Tensor:
        hidden = visibility.hidden_and_bias(dense, cells, keys).hidden
        if hidden is None:
            return torch.ones(1, 1, len(keys), dtype=torch.bool, device=problem.device)
        return ~hidden

    unmasked = problem.unmasked()
    if problem.attn_mask is not None or problem.seq_lens is not None:
        yield Fault("mask_dropped", "there is no mask at all", unmasked)
    yield from _misread(unmasked, attends, "the mask")


def _misread(unmasked: Problem, attends: MaskFunction, name: str) -> Iterator[Fault[Problem]]:
    """The faults of applying the boolean mask `attends` inverted, or as numbers."""

    def inverted(cells: Cells, keys: Tensor) -> Tensor:
        return ~attends(cells, keys)

    def as_number(cells: Cells, keys: Tensor) -> Tensor:
        return attends(cells, keys).double()

    condition = f"{name} is inverted, as when an additive mask is cast to bool"
    yield Fault("mask_inverted", condition, replace(unmasked, attn_mask=inverted))
    condition = f"{name} is added to the logits as 1 and 0"
    yield Fault("mask_added_as_number", condition, replace(unmasked, attn_mask=as_number))


def scale_faults(problem: Problem, cells: Cells) -> Iterator[Fault[Problem]]:
    """Faults in how the scales of float8 keys and values are used."""
    if problem.kv_scales is None:
        return
    key = problem.kv_scales.key
    value = problem.kv_scales.value
    one = torch.ones_like(key)
    readings = {
        "the scales are ignored": KvScales(one, one),
        "k_scale is ignored": KvScales(one, value),
        "v_scale is ignored": KvScales(key, one),
        "the scales are swapped": KvScales(value, key),
    }
    for words, used in readings.items():
        if not (torch.equal(used.key, key) and torch.equal(used.value, value)):
            fault = with_kv_scales(problem, cells, used)
            yield fault._replace(condition=f"{words}, so {fault.condition}", min_cells=4)


def with_kv_scales(problem: Problem, cells: Cells, used: KvScales) -> Fault[Problem]:
    """The fault of a kernel that applies `used` instead of the problem's scales."""
    intended = problem.kv_scales
    assert intended is not None
    kv_heads = problem.kv_heads[cells.heads].unique()

    def described(scales: Tensor) -> str:
        shown = scales[cells.batch, kv_heads]
        return listed_values(shown[:1] if (shown == shown[0]).all() else shown)

    condition = (
        f"K is scaled by {described(used.key)} and V by {described(used.value)}, "
        f"not by {described(intended.key)} and {described(intended.value)}"
    )
    key = problem.key * (used.key / intended.key).float()[..., None, None]
    value = problem.value * (used.value / intended.value).float()[..., None, None]
    return Fault("kv_scale", condition, replace(problem, key=key, value=value, kv_scales=used))


def cache_faults(problem: Problem, cache: CacheContents) -> Iterator[Fault[Problem]]:
    """Faults that the cache's contents suggest: it differs from the history, or was misread."""
    differs = _differs(cache.key, problem.key) | _differs(cache.value, problem.value)
    if differs.any():
        positions = spans(differs.nonzero().flatten().tolist())
        condition = f"the cache is read, which differs from the history at keys {positions}"
        key = problem.key if cache.key is None else cache.key
        value = problem.value if cache.value is None else cache.value
        yield Fault("kv_history", condition, replace(problem, key=key, value=value))
    if cache.listing is not None:
        yield _listing_fault(problem, cache.listing)


def _differs(cached: Tensor | None, history: Tensor) -> Tensor:
    """At which keys, `[S]`, two `[B, Hkv, S, D]` differ."""
    if cached is None:
        return torch.zeros(history.shape[2], dtype=torch.bool)
    return (cached.float() != history.float()).any(dim=(0, 1, 3)).cpu()


def _listing_fault(problem: Problem, listing: ListedKeys) -> Fault[Problem]:
    """The fault of attending to the listed keys in place of the right ones."""
    keys = torch.arange(problem.num_keys)
    only_row = Cells(0, torch.tensor([0]), torch.tensor([0]))
    hidden = visibility.hidden_and_bias(problem, only_row, keys).hidden
    is_visible = torch.ones_like(keys, dtype=torch.bool) if hidden is None else ~hidden[0, 0].cpu()
    is_foreign = listing.positions < 0
    times_listed = listing.positions[~is_foreign].bincount(minlength=len(keys))
    missed = keys[is_visible & (times_listed == 0)]
    num_foreign = int(is_foreign.sum())

    parts = _key_phrases(missed, "missed")
    parts += _key_phrases(keys[~is_visible & (times_listed > 0)], "seen from outside the window")
    parts += _key_phrases(keys[times_listed > 1], "seen twice")
    if num_foreign:
        slots = "1 slot is" if num_foreign == 1 else f"{num_foreign} slots are"
        parts.append(f"{slots} read that the request never wrote")
    as_listed = replace(
        problem.without_window(), key=listing.key, value=listing.value, is_causal=False
    )
    is_swap = num_foreign > 0 and len(missed) > 0
    return Fault("kv_history" if is_swap else "wrong_keys", " and ".join(parts), as_listed)


def _key_phrases(positions: Tensor, what: str) -> list[str]:
    if not len(positions):
        return []
    if len(positions) == 1:
        return [f"key {int(positions)} is {what}"]
    return [f"keys {spans(positions.tolist())} are {what}"]
