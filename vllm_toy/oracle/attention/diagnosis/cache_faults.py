"""Faults that only a caller can suggest, because it knows what the kernel's cache held."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.spec import Call
from vllm_toy.oracle.pattern import spans
from vllm_toy.oracle.tensors import as_float_tensor, to_bhld


class Listing(NamedTuple):
    """All that a kernel with one query row was told to attend to, in any order."""

    key: Tensor  # In the call's layout, with `n` keys.
    value: Tensor
    positions: Tensor  # [n]: which of the call's keys each stands for, or -1 for none.


def _like_inputs(name: str, x: Any, call: Call) -> Tensor:
    return to_bhld(name, as_float_tensor(name, x), call.layout).to(call.problem.query.device)


def cache_faults(call: Call, cached_key: Any, cached_value: Any) -> list[Fault]:
    problem = call.problem
    cached: dict[str, Any] = {}
    differs = torch.zeros(problem.num_keys, dtype=torch.bool)
    for name, given in (("key", cached_key), ("value", cached_value)):
        if given is None:
            continue
        cached[name] = _like_inputs(f"cached_{name}", given, call)
        history = getattr(problem, name)
        if cached[name].shape != history.shape:
            raise InputError(f"cached_{name} must have the shape of {name}")
        differs |= (cached[name].float() != history.float()).any(dim=(0, 1, 3)).cpu()
    if not differs.any():
        return []
    positions = spans(differs.nonzero().flatten().tolist())
    condition = f"the cache is read, which differs from the history at keys {positions}"
    return [Fault("kv_history", condition, dataclasses.replace(problem, **cached))]


def _keys(positions: Tensor, what: str) -> list[str]:
    if len(positions) == 1:
        return [f"key {int(positions)} is {what}"]
    return [f"keys {spans(positions.tolist())} are {what}"] if len(positions) else []


def listing_fault(call: Call, listing: Listing) -> Fault:
    problem, positions = call.problem, listing.positions
    keys = torch.arange(problem.num_keys)
    only_row = Cells(0, torch.tensor([0]), torch.tensor([0]))
    hidden, _ = visibility.hidden_and_bias(problem, only_row, keys)
    is_visible = torch.ones_like(keys, dtype=torch.bool) if hidden is None else ~hidden[0, 0].cpu()
    times_listed = positions[positions >= 0].bincount(minlength=len(keys))
    missed = keys[is_visible & (times_listed == 0)]
    num_foreign = int((positions < 0).sum())

    parts = _keys(missed, "missed")
    parts += _keys(keys[~is_visible & (times_listed > 0)], "seen from outside the window")
    parts += _keys(keys[times_listed > 1], "seen twice")
    if num_foreign:
        slots = "1 slot is" if num_foreign == 1 else f"{num_foreign} slots are"
        parts.append(f"{slots} read that the request never wrote")
    faulty = dataclasses.replace(
        problem,
        key=_like_inputs("listed_key", listing.key, call),
        value=_like_inputs("listed_value", listing.value, call),
        is_causal=False,
        window=None,
    )
    is_swap = num_foreign > 0 and len(missed) > 0
    return Fault("kv_history" if is_swap else "wrong_keys", " and ".join(parts), faulty)
