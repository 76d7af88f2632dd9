"""Faults that only a caller can suggest, because it knows what the kernel's cache held."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.cache_contents import CacheContents, ListedKeys
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.pattern import spans


def cache_faults(problem: Problem, cache: CacheContents) -> Iterator[Fault]:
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


def _listing_fault(problem: Problem, listing: ListedKeys) -> Fault:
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
