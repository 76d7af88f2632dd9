"""Imitates a device's rounding by adding noise of that size to each op of the reference.

How far a row moves between noisy runs is the error that a sound device may show in it.
"""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm_toy.reference.routing import DECISIONS, Choice, Routing
from vllm_toy.reference.source import Formats

# The root mean square of one rounding, relative to the value. That of float32 stands for a whole
# op, since its sums are rounded as coarsely as its results.
_ROUNDING = {
    "float32": 4e-6,
    "float16": 2.1e-4,
    "bfloat16": 1.66e-3,
    "float8_e4m3fn": 2.66e-2,
    "float8_e5m2": 5.3e-2,
}
BFLOAT16 = _ROUNDING["bfloat16"]
FLOAT16 = _ROUNDING["float16"]  # TF32 has the same bits.
ANGLE_ROUNDING = 1.2e-7  # RoPE's angles are float32, whatever the dtype.

_LINEAR = {"linear", "addmm", "grouped_mm"}
_KERNELS = _LINEAR | {
    *("matmul", "mm", "bmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"),
    *("layer_norm", "rms_norm", "scaled_dot_product_attention"),
    *("silu", "gelu", "tanh", "sigmoid", "softplus"),
}
# Outside the layers, such arithmetic also works out masks and positions, which are not rounded.
_ARITHMETIC = {"add", "radd", "iadd", "sub", "mul", "rmul", "imul", "div", "truediv", "index_add"}
_TABLES = {"cos", "sin", "polar"}
_POOL_SIZE = 2**19
_KEPT = "is_kept_in_float32"  # An attribute of a tensor.


@dataclass(frozen=True)
class Roundings:
    """What a sound device rounds, and by how much."""

    of_ops: float  # The relative error of one op, as a root mean square.
    of_linear: float  # That of a linear layer.
    kv_cache: torch.dtype | None = None
    rounds_logits: bool = False
    tables: torch.dtype | None = None  # RoPE's cosines and sines are really rounded to it.

    @classmethod
    def of(cls, formats: Formats) -> "Roundings":
        of_ops = _ROUNDING["float16" if formats.uses_tf32 else formats.dtype]
        if formats.rounds_logits:
            of_ops = BFLOAT16
        # Both operands are rounded, and each moves the result as one rounding would.
        of_linear = math.sqrt(2) * _ROUNDING[formats.linear] if formats.linear else of_ops
        kv_cache = getattr(torch, formats.kv_cache) if formats.kv_cache else None
        return cls(of_ops, of_linear, kv_cache, formats.rounds_logits)

    @property
    def has_float8(self) -> bool:
        return self.of_linear > BFLOAT16 or self.kv_cache is not None

    def in_tf32(self) -> "Roundings":
        return replace(self, of_ops=FLOAT16, of_linear=max(self.of_linear, FLOAT16))

    def coarser(self) -> "Roundings":
        """The most that a kernel with the right formula may lose: bfloat16 throughout."""
        of_linear = max(self.of_linear, BFLOAT16)
        return replace(self, of_ops=BFLOAT16, of_linear=of_linear, rounds_logits=True)


EXACT = Roundings(0.0, 0.0)


def allowed_noise(formats: Formats) -> str:
    """The arithmetic whose rounding a check allows, in words that complete "the noise of ..."."""
    words = formats.dtype
    if formats.rounds_logits:
        words = "bfloat16"
    elif formats.uses_tf32 and formats.dtype == "float32":
        words = "TF32"
    in_float8 = {"linear layers": formats.linear, "the KV cache": formats.kv_cache}
    places = [f"{name} in {place}" for place, name in in_float8.items() if name]
    return f"{words} (with {' and '.join(places)})" if places else words


def mark_float32(model: nn.Module, names: Iterable[str]) -> None:
    """Mark the vectors among `names` that transformers keeps in float32 whatever the dtype.

    Arithmetic with one, such as adding a router's bias, is in float32 and gets no noise.
    """
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name in names:
        path, _, leaf = name.rpartition(".")
        x = getattr(model.get_submodule(path), leaf, None)
        if isinstance(x, Tensor) and x.squeeze().ndim == 1:
            is_buffer = not isinstance(x, nn.Parameter)
            if is_buffer or any(pattern in name for pattern in kept):
                setattr(x, _KEPT, True)


def _is_kept(x: object) -> bool:
    return isinstance(x, Tensor) and (hasattr(x, _KEPT) or hasattr(x._base, _KEPT))


def least_noise(rounding: float, size: Tensor) -> Tensor:
    """The least error of rows of norm `size`, if an input, a weight and the result are rounded."""
    return math.sqrt(3) * rounding * size


@functools.cache
def _factors(rounding: float, device: torch.device) -> Tensor:
    """A pool of random factors around 1. Drawing anew for each op would cost more than the op."""
    generator = torch.Generator().manual_seed(0)
    unit = (torch.rand(2 * _POOL_SIZE, generator=generator) - 0.5) * math.sqrt(12)
    return (1 + rounding * unit).to(device)


class Noise(TorchFunctionMode):
    """While entered, disturbs the result of each op, and hands routers' choices to `routing`."""

    def __init__(self, roundings: Roundings, seed: int = 0, routing: Routing | None = None) -> None:
        super().__init__()
        self.routing = routing
        self.roundings = roundings
        self.in_layer = False
        self.choices: list[Choice] = []
        self._fixed: float | None = None
        self._random = random.Random(seed)

    @contextlib.contextmanager
    def at(self, rounding: float) -> Iterator[None]:
        """Within the block, every op rounds by this much at most, and at 0 not at all."""
        before = self._fixed
        self._fixed = min(rounding, self.roundings.of_ops)
        try:
            yield
        finally:
            self._fixed = before

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in DECISIONS and self.routing and self.in_layer and self._fixed is None:
            return self.routing.decide(name, func, args, kwargs or {}, result, self.choices)
        if name in _TABLES and self.roundings.tables and isinstance(result, Tensor):
            table = torch.view_as_real(result) if result.is_complex() else result
            table.copy_(table.to(self.roundings.tables))
        rounding = self._rounding_of(name)
        if rounding and name in _ARITHMETIC and any(map(_is_kept, args)):
            return result
        if rounding and isinstance(result, Tensor) and result.is_floating_point():
            self.disturb(result, rounding)
        return result

    def _rounding_of(self, name: str) -> float:
        if name not in _KERNELS and name not in _ARITHMETIC:
            return 0.0
        if self._fixed is not None:
            return self._fixed
        if self.in_layer:
            return self.roundings.of_linear if name in _LINEAR else self.roundings.of_ops
        return self.roundings.of_ops if name in _KERNELS else 0.0

    def disturb(self, x: Tensor, rounding: float) -> None:
        """Add relative noise to `x` in place. Call it only where ops get no noise of their own."""
        dense = x.contiguous()
        flat = dense.view(-1)
        for piece in flat.split(_POOL_SIZE) if flat.numel() > _POOL_SIZE else [flat]:
            start = self._random.randrange(_POOL_SIZE)
            factors = _factors(rounding, x.device)[start : start + piece.numel()]
            piece.mul_(factors)  # Not x + x * noise, which makes NaN of a mask's infinity.
        if dense is not x:
            x.copy_(dense)

    def through_cache(self, x: Tensor) -> Tensor:
        """Round `x` as a float8 cache would, on a grid that differs from run to run."""
        dtype = self.roundings.kv_cache
        if dtype is None:
            return x
        shift = self._random.uniform(0.75, 1.0)
        fits = x.abs() < torch.finfo(dtype).max
        return torch.where(fits, (x * shift).to(dtype).float() / shift, x)


class Silence(Noise):
    """No noise, for an exact run that need not note a router's choices. It intercepts no op."""

    def __init__(self) -> None:
        super().__init__(EXACT)

    def __enter__(self) -> "Silence":
        return self

    def __exit__(self, *error: object) -> None:
        pass
