"""Draws attention calls from real activations."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scripts.benchmarks.verdicts import kernels
from scripts.benchmarks.verdicts.activations import Layer

Spec = dict[str, Any]
FEATURES = (
    *("plain", "window", "long_window", "packed", "padded", "left_padded", "chunk", "image"),
    *("softcap", "sinks", "alibi", "float8", "paged"),
)
# One query has neither neighbours in a packed batch nor pads or an image of its own.
DECODE_FEATURES = tuple(f for f in FEATURES if f not in ("packed", "left_padded", "image"))
BLOCK_SIZE = 16


class Cache(NamedTuple):
    """All of a layer's tokens in shuffled blocks, so that unused slots hold real keys too."""

    key: Tensor  # [blocks, BLOCK_SIZE, Hkv, D]
    value: Tensor
    table: Tensor  # [blocks]

    def read(self, table: Tensor, length: int) -> Spec:
        key, value = (x[table].flatten(0, 1)[:length].transpose(0, 1)[None] for x in self[:2])
        return {"key": key, "value": value}


@dataclass(frozen=True)
class Case:
    query: Tensor  # [1, H, L, D]
    key: Tensor  # [1, Hkv, S, D]
    value: Tensor
    spec: Spec
    cache: Cache | None = None
    num_pads: int = 0  # Rows at the start that see no key.

    @property
    def num_keys(self) -> int:
        return self.key.shape[2]

    def run(self, kernel: kernels.Kernel, **changes: Any) -> Tensor:
        """`changes` replace tensors or keywords; None removes a keyword."""
        tensors = {"query": self.query, "key": self.key, "value": self.value}
        given = {name: x for name, x in (tensors | self.spec | changes).items() if x is not None}
        dtype = torch.float64 if kernel is kernels.exact else self.query.dtype
        for name, scale_name in (("key", "k_scale"), ("value", "v_scale")):
            scale = given.pop(scale_name, torch.ones(1))
            given[name] = (given[name].double() * scale[:, None, None]).to(dtype)
        output = kernel(**given)
        output[:, :, : self.num_pads] = 0
        return output

    def arguments(self, output: Tensor) -> Spec:
        """Those of `check_attention`."""
        given = {"query": self.query, "key": self.key, "value": self.value, "output": output}
        if self.cache is None:
            return given | self.spec
        paged = {
            "key": self.cache.key,
            "value": self.cache.value,
            "block_table": self.cache.table[None],
            "cache_seqlens": [self.num_keys],
        }
        return given | paged | {"layout": "BHLD", "is_causal": True}

    def last_rows(self, count: int) -> "Case":
        """The causal call of the last queries alone."""
        spec = self.spec | {"is_causal": True, "query_offset": self.num_keys - count}
        return replace(self, query=self.query[:, :, -count:], spec=spec)


def _in_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x`, `[1, Hkv, S, D]`, quantised, and its scale for each head."""
    scale = x.float().abs().amax(dim=(0, 2, 3)) / torch.finfo(torch.float8_e4m3fn).max
    return (x.float() / scale[:, None, None]).to(torch.float8_e4m3fn), scale


def _in_blocks(key: Tensor, value: Tensor, rng: random.Random) -> Cache:
    num_blocks = key.shape[2] // BLOCK_SIZE
    table = torch.tensor(rng.sample(range(num_blocks), num_blocks))

    def stored(x: Tensor) -> Tensor:
        tokens = x[0, :, : num_blocks * BLOCK_SIZE].transpose(0, 1)
        return tokens.unflatten(0, (num_blocks, BLOCK_SIZE))[table.argsort()]

    return Cache(stored(key), stored(value), table)


def draw(layer: Layer, dtype: torch.dtype, feature: str, rng: random.Random) -> Case:
    """Two KV heads of the layer or four plain heads, over a prefix of its tokens."""
    group = layer.query.shape[1] // layer.key.shape[1]
    count = 4 if group == 1 else 2
    first = rng.randrange(layer.key.shape[1] - count + 1)
    length = layer.key.shape[2] if feature == "long_window" else rng.randint(32, 192)
    query = layer.query[:, first * group : (first + count) * group, :length].to(dtype)
    all_keys = layer.key[:, first : first + count].to(dtype)
    all_values = layer.value[:, first : first + count].to(dtype)
    spec: Spec = {"is_causal": layer.is_causal}
    case = Case(query, all_keys[:, :, :length], all_values[:, :, :length], spec)
    num_heads = query.shape[1]
    keys = torch.arange(length)
    cut = rng.randint(4, length - 4)
    match feature:
        case "window":
            spec["window"] = rng.randint(4, length // 2)
        case "long_window":
            spec["window"] = length - 16
            return case.last_rows(32)
        case "packed":
            spec["seq_lens"] = [cut, length - cut]
        case "padded":
            spec["attn_mask"] = (keys < cut)[None, None, None]
        case "left_padded":
            spec |= {"is_causal": True, "attn_mask": (keys >= 3)[None, None, None]}
            return replace(case, num_pads=3)
        case "chunk":
            return case.last_rows(rng.choice([1, 4, 24]))
        case "image":
            in_image = (keys >= cut // 2) & (keys < cut // 2 + 16)
            mask = (keys <= keys[:, None]) | (in_image & in_image[:, None])
            spec |= {"is_causal": False, "attn_mask": mask}
        case "softcap":
            spec["softcap"] = rng.choice([20.0, 50.0])
        case "sinks":
            spec["sinks"] = torch.tensor([rng.uniform(0, 3) for _ in range(num_heads)])
        case "alibi":  # The second half of the heads of a model with twice as many.
            spec["alibi_slopes"] = 2 ** (-4 - 4 * torch.arange(1, num_heads + 1) / num_heads)
        case "float8":
            key, spec["k_scale"] = _in_float8(case.key)
            value, spec["v_scale"] = _in_float8(case.value)
            return replace(case, key=key, value=value)
        case "paged":
            case = replace(case, cache=_in_blocks(all_keys, all_values, rng))
            return case.last_rows(rng.choice([1, 4, 24]))
    return case
