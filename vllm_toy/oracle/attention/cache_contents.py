"""What the caller knows about the kernel's KV cache. It only serves to explain a failure."""

from typing import NamedTuple

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import AttentionCall
from vllm_toy.oracle.attention.scales import dequantise


class ListedKeys(NamedTuple):
    """All that a kernel with one query row was told to attend to, in any order."""

    key: Tensor  # [1, Hkv, n, D]
    value: Tensor  # [1, Hkv, n, Dv]
    positions: Tensor  # [n]: which of the call's keys each stands for, or -1 for none


class CacheContents(NamedTuple):
    key: Tensor | None  # [B, Hkv, S, D]
    value: Tensor | None  # [B, Hkv, S, Dv]
    listing: ListedKeys | None


def cache_contents(call: AttentionCall) -> CacheContents:
    return CacheContents(
        key=_cached(call, "key", call.spec.cached_key, call.problem.key),
        value=_cached(call, "value", call.spec.cached_value, call.problem.value),
        listing=_listing(call),
    )


def _cached(call: AttentionCall, name: str, given: Tensor | None, history: Tensor) -> Tensor | None:
    if given is None:
        return None
    cached = call.like_inputs(f"cached_{name}", given)
    if cached.shape != history.shape:
        raise InputError(f"cached_{name} must have the shape of {name}")
    return _scaled(call, name, cached)


def _scaled(call: AttentionCall, name: str, x: Tensor) -> Tensor:
    scales = call.problem.kv_scales
    return x if scales is None else dequantise(x, getattr(scales, name))


def _listing(call: AttentionCall) -> ListedKeys | None:
    spec = call.spec
    if spec.listed_key is None or spec.listed_value is None or spec.listed_positions is None:
        return None
    return ListedKeys(
        key=_scaled(call, "key", call.like_inputs("listed_key", spec.listed_key)),
        value=_scaled(call, "value", call.like_inputs("listed_value", spec.listed_value)),
        positions=spec.listed_positions,
    )
