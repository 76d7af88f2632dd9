"""Faults that only a caller can suggest, because it knows what the kernel's cache held."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import Call
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.pattern import spans


def cache_faults(call: Call) -> list[Fault]:
    return [*_differing_cache(call), *_wrong_listing(call)]


def _differing_cache(call: Call) -> list[Fault]:
    problem = call.problem
    cached: dict[str, Any] = {}
    differs = torch.zeros(problem.num_keys, dtype=torch.bool)
    for name, given in (("key", call.spec.cached_key), ("value", call.spec.cached_value)):
        if given is None:
            continue
        cached[name] = call.like_inputs(f"cached_{name}", given)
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


def _wrong_listing(call: Call) -> list[Fault]:
    problem = call.problem
    spec = call.spec
    if spec.listed_key is None or spec.listed_value is None or spec.listed_positions is None:
        return []
    positions = spec.listed_positions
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
        key=call.like_inputs("listed_key", spec.listed_key),
        value=call.like_inputs("listed_value", spec.listed_value),
        is_causal=False,
        window=None,
    )
    is_swap = num_foreign > 0 and len(missed) > 0
    return [Fault("kv_history" if is_swap else "wrong_keys", " and ".join(parts), faulty)]
