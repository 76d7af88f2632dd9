"""Draws attention calls from real activations, and the faults that can befall them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from scripts.verdicts import kernels
from scripts.verdicts.activations import Layer

Spec = dict[str, Any]
FEATURES = ("plain", "window", "long_window", "packed", "padded", "chunk", "softcap", "sinks")


@dataclass(frozen=True)
class Case:
    query: Tensor
    key: Tensor
    value: Tensor
    spec: Spec

    def run(self, kernel: kernels.Kernel, **changes: Any) -> Tensor:
        spec = {name: x for name, x in (self.spec | changes).items() if x is not None}
        return kernel(self.query, self.key, self.value, **spec)


def draw(layer: Layer, dtype: torch.dtype, feature: str, rng: random.Random) -> Case:
    """Two KV heads of the layer or four plain heads, over a prefix of its tokens."""
    group = layer.query.shape[1] // layer.key.shape[1]
    count = 4 if group == 1 else 2
    first = rng.randrange(layer.key.shape[1] - count + 1)
    length = layer.key.shape[2] if feature == "long_window" else rng.randint(32, 192)
    query = layer.query[:, first * group : (first + count) * group, :length].to(dtype)
    key = layer.key[:, first : first + count, :length].to(dtype)
    value = layer.value[:, first : first + count, :length].to(dtype)
    spec: Spec = {"is_causal": layer.is_causal}
    cut = rng.randint(4, length - 4)
    match feature:
        case "window":
            spec["window"] = rng.randint(4, length // 2)
        case "long_window":
            query = query[:, :, -32:]
            spec |= {"is_causal": True, "query_offset": length - 32, "window": length - 16}
        case "packed":
            spec["seq_lens"] = [cut, length - cut]
        case "padded":
            spec["attn_mask"] = (torch.arange(length) < cut)[None, None, None]
        case "chunk":
            rows = rng.choice([1, 4, 24])
            query = query[:, :, -rows:]
            spec |= {"is_causal": True, "query_offset": length - rows}
        case "softcap":
            spec["softcap"] = rng.choice([20.0, 50.0])
        case "sinks":
            spec["sinks"] = torch.tensor([rng.uniform(0, 3) for _ in range(query.shape[1])])
    return Case(query, key, value, spec)


@dataclass(frozen=True)
class Fault:
    name: str
    cause: str | None  # None if no cause in the catalogue describes it.
    features: tuple[str, ...]
    # What the kernel is given instead, or None where the fault cannot occur.
    changes: Callable[[Case, random.Random], Spec | None] = field(default=lambda case, rng: {})
    spoil: Callable[[Tensor], Tensor] = field(default=lambda output: output)


def _scaled(*factors: float) -> Callable[[Case, random.Random], Spec]:
    return lambda case, rng: {"scale": case.query.shape[3] ** -0.5 * rng.choice(factors)}


def _window(case: Case, rng: random.Random) -> Spec:
    return {"window": case.spec["window"] + rng.choice([-1, 1])}


def _causal(was: bool) -> Callable[[Case, random.Random], Spec | None]:
    return lambda case, rng: {"is_causal": not was} if case.spec["is_causal"] == was else None


def _tiled_heads(case: Case, rng: random.Random) -> Spec | None:
    num_heads = case.query.shape[1]
    num_kv_heads = case.key.shape[1]
    if num_kv_heads == num_heads:
        return None
    return {"kv_heads": torch.arange(num_heads) % num_kv_heads}


def _skipped_key(case: Case, rng: random.Random) -> Spec:
    return {"attn_mask": torch.arange(case.key.shape[2]) != rng.randrange(1, case.key.shape[2])}


_ANY = ("plain", "window", "packed", "chunk")
FAULTS = (
    Fault("images see each other", "mask_dropped", ("packed",), lambda c, r: {"seq_lens": None}),
    Fault("padding is attended", "mask_dropped", ("padded",), lambda c, r: {"attn_mask": None}),
    Fault(
        "mask inverted",
        "mask_inverted",
        ("padded",),
        lambda c, r: {"attn_mask": ~c.spec["attn_mask"]},
    ),
    Fault(
        "mask added as 1 and 0",
        "mask_added_as_number",
        ("padded",),
        lambda c, r: {"attn_mask": c.spec["attn_mask"].float()},
    ),
    Fault("causal mask dropped", "causal_dropped", ("plain", "packed"), _causal(True)),
    Fault("causal mask added", "causal_spurious", ("plain", "packed"), _causal(False)),
    Fault("top-left triangle", "causal_misaligned", ("chunk",), lambda c, r: {"query_offset": 0}),
    Fault("window dropped", "window_dropped", ("window",), lambda c, r: {"window": None}),
    Fault("window off by one", "window_off_by_one", ("window",), _window),
    Fault("long window off by one", "window_off_by_one", ("long_window",), _window),
    Fault("scale far off", "scale", _ANY, _scaled(0.5, math.sqrt(0.5), math.sqrt(2), 8)),
    Fault("scale off by 1%", "scale", _ANY, _scaled(0.99, 1.01)),
    Fault("softcap dropped", "softcap_dropped", ("softcap",), lambda c, r: {"softcap": None}),
    Fault("sinks dropped", "sinks_dropped", ("sinks",), lambda c, r: {"sinks": None}),
    Fault("KV heads tiled", "gqa_order", _ANY, _tiled_heads),
    Fault("output left at zero", "output_unwritten", _ANY, spoil=torch.zeros_like),
    Fault("output is NaN", "non_finite", _ANY, spoil=lambda output: output * math.nan),
    Fault("one key skipped", None, ("plain", "chunk"), _skipped_key),
    Fault("channels shifted", None, _ANY, spoil=lambda output: output.roll(1, dims=-1)),
)
EXTENTS = ("everywhere", "one head", "one row")


def region(case: Case, extent: str, rng: random.Random) -> Tensor:
    """Where a fault strikes, `[1, H, L, 1]`. One row means that row in every head."""
    _, num_heads, num_rows, _ = case.query.shape
    struck = torch.zeros(1, num_heads, num_rows, 1, dtype=torch.bool)
    heads = rng.randrange(num_heads) if extent == "one head" else slice(None)
    rows = rng.randrange(num_rows) if extent == "one row" else slice(None)
    struck[:, heads, rows] = True
    return struck


def counts(sound: Tensor, faulty: Tensor, dtype: torch.dtype) -> bool:
    """Whether, in float64, the fault moves a row by four roundoffs and 1e-4 of its norm."""
    threshold = max(4 * torch.finfo(dtype).eps / 2, 1e-4)
    return not ((faulty - sound).norm(dim=-1) <= threshold * sound.norm(dim=-1)).all()
