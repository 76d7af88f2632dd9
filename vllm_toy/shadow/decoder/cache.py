"""Checks of a decoder layer's KV cache: its slots, its writes, its float8 scales and its contents.

`CacheReader` copies from the cache on the serving thread. The checks run on the checker's.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV, Cache, Float8Scales
from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.runners import Runner
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.oracle.wording import spans
from vllm_toy.shadow.decoder.history import LayerTask

# Kernels divide by the scale in their own ways, some in 16 bits, so a near tie may go either way.
_TIE = 2.0**-7


def certain_bug(causes: tuple[str, ...], evidence: str, heads: range, position: int) -> Finding:
    """A bug that no rounding budget could excuse, and whose ratio is therefore infinite."""
    return Finding(
        Verdict.BUG,
        causes,
        budget_ratio=math.inf,
        worst=Location(0, heads.start, position),
        evidence=(evidence,),
        head_ratios=(math.inf,) * len(heads),
    )


@dataclass(frozen=True)
class SlotMapping:
    """The slots of a segment's tokens by the scheduler and by the call, each `[tokens]`."""

    start: int  # The position of the first.
    scheduled: Tensor
    told: Tensor  # From the call's `slot_mapping`.

    def check(self, heads: range) -> Finding | None:
        wrong = (self.told != self.scheduled).nonzero().flatten()
        if not len(wrong):
            return None
        first = int(wrong[0])
        evidence = (
            f"The slot_mapping is wrong at positions {spans((wrong + self.start).tolist())}: "
            f"it sends position {self.start + first} to slot {int(self.told[first])}, "
            f"and the scheduler gave it slot {int(self.scheduled[first])}."
        )
        return certain_bug(("wrong_slot",), evidence, heads, self.start + first)


def _differs(stored: Tensor, received: Tensor) -> Tensor:
    """Which tokens differ, `[tokens]`, between two `[tokens, kv_heads, D]`."""
    is_same = torch.isclose(stored, received, rtol=0, atol=0, equal_nan=True)
    return ~is_same.flatten(1).all(dim=1)


@dataclass(frozen=True)
class CacheWrite:
    """Some new tokens' K and V, and what their scheduled slots held after the call."""

    start: int  # The position of the first.
    received: KV
    stored: KV

    def check(self, heads: range) -> Finding | None:
        lacks_key = _differs(self.stored.key, self.received.key)
        lacks_value = _differs(self.stored.value, self.received.value)
        wrong = (lacks_key | lacks_value).nonzero().flatten()
        positions = (wrong + self.start).tolist()
        if not positions:
            return None
        evidence = (
            f"After the call, the cache lacks the K and V of positions {spans(positions)}. "
            "The write was lost, or followed a wrong slot_mapping."
        )
        return certain_bug(("kv_history", "wrong_slot"), evidence, heads, positions[0])


class _Quantiser(NamedTuple):
    dtype: torch.dtype
    scale: Tensor  # [heads, 1]

    def clipped(self, x: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max * self.scale
        return x.float().clamp(-largest, largest)

    def rounded(self, x: Tensor) -> Tensor:
        """Round `[tokens, heads, D]` to float8, as float32. This undoes a rounding to 16 bits."""
        return (self.clipped(x) / self.scale).to(self.dtype).float() * self.scale

    def rounded_like(self, x: Tensor, held: Tensor) -> Tensor:
        """Round as `rounded` does, but take `held` wherever that is as near to `x`."""
        ours = self.rounded(x)
        exact = self.clipped(x)
        is_tie = (held - exact).abs() <= (ours - exact).abs() + _TIE * exact.abs()
        return held.where(is_tie, ours)


@dataclass(frozen=True)
class QuantisedCache:
    """Rounds our own history as a float8 cache should, so that a check needs no wider budget."""

    cache_dtype: str
    scales: Float8Scales

    def _of(self, scale: Tensor) -> _Quantiser:
        return _Quantiser(getattr(torch, self.cache_dtype), scale)

    def query(self, query: Tensor) -> Tensor:
        """The exact values of a query that arrived in float8. Any other stays as it is."""
        scale = self.scales.query
        return query if scale is None else _Quantiser(torch.float8_e4m3fn, scale).rounded(query)

    def held(self, read: KV) -> KV:
        """The exact values of what was read from the cache."""
        key = self._of(self.scales.key).rounded(read.key)
        return KV(key, self._of(self.scales.value).rounded(read.value))

    def history(self, received: KV, held: KV) -> KV:
        """Quantise our history. `held` is what the cache has for it, and settles ties."""
        key = self._of(self.scales.key).rounded_like(received.key, held.key)
        return KV(key, self._of(self.scales.value).rounded_like(received.value, held.value))

    def check_range(self, received: KV, heads: range, position: int) -> Finding | None:
        """Find a bug if clipping costs more than rounding could. Our history would hide that."""
        info = torch.finfo(getattr(torch, self.cache_dtype))
        parts = {"k": (received.key, self.scales.key), "v": (received.value, self.scales.value)}
        for name, (x, scale) in parts.items():
            exact = x.float()
            loss = float((self._of(scale).clipped(exact) - exact).norm() / exact.norm())
            if loss > info.eps:
                evidence = (
                    f"{name.upper()} reaches {float((exact.abs() / scale).max()):.4g} times "
                    f"{name}_scale, and {self.cache_dtype} ends at {info.max:g}. Clipping changes "
                    f"it by {loss:.0%}. Calibrate the scales, or use --kv-cache-dtype auto."
                )
                return certain_bug(("kv_scale",), evidence, heads, position)
        return None


class CacheView(NamedTuple):
    """A request's history, as read from the cache through some block table."""

    held: KV
    evidence: tuple[str, ...] = ()


class ListedView(NamedTuple):
    """What a decode kernel was told to attend to, where that is not what it should."""

    held: KV
    slots: Tensor  # [n]
    scheduled: Tensor  # [S]: the slot of each of the request's positions
    evidence: tuple[str, ...]

    def added_to(self, spec: AttentionSpec) -> AttentionSpec:
        """The spec with these keys, so that a diagnosis can try them."""
        if not len(self.slots):
            return spec
        position_of = {slot: position for position, slot in enumerate(self.scheduled.tolist())}
        positions = [position_of.get(slot, -1) for slot in self.slots.tolist()]
        return dataclasses.replace(
            spec,
            listed_key=self.held.key,
            listed_value=self.held.value,
            listed_positions=torch.tensor(positions),
        )


@dataclass
class CacheEvidence:
    """What was read from the cache for one check, so that a fault in it can be named."""

    written: CacheWrite | None = None
    listed: ListedView | None = None
    views: list[CacheView] = field(default_factory=list)

    @property
    def num_histories(self) -> int:
        """How many of its parts are about as large as the request's history."""
        return len(self.views) + (self.listed is not None)


class CacheReader:
    """Copies what one layer's cache holds, to fill a history or to gather evidence."""

    def __init__(self, module: DecoderAttention, runner: Runner, cache: Cache) -> None:
        self._module = module
        self._runner = runner
        self._cache = cache

    def catch_up(self, task: LayerTask, length: int, call: KernelCall) -> None:
        """Extend the task's history to `length` tokens, through the scheduler's block table."""
        history = task.history
        slots = self._runner.scheduled_slots(task.segment, self._module)[history.length : length]
        history.append(self._cache.read(call.storage, slots, history.kv_heads))
        history.from_cache = True

    def evidence(
        self, task: LayerTask, rows: range, received: KV | None, call: KernelCall, is_thorough: bool
    ) -> CacheEvidence:
        """Read the cache after a call that brought `received` for `rows`.

        Unless `is_thorough`, only the likeliest view is read.
        """
        segment = task.segment
        scheduled = self._runner.scheduled_slots(segment, self._module)
        found = CacheEvidence()

        def read(slots: Tensor) -> KV:
            return self._cache.read(call.storage, slots, task.history.kv_heads)

        if received is not None and self._cache.stored_dtype(call.storage) == received.key.dtype:
            stored = read(scheduled[segment.start :][rows.start : rows.stop])
            found.written = CacheWrite(segment.start + rows.start, received, stored)

        if self._runner.stalls_for_metadata and not is_thorough:
            found.views.append(CacheView(read(scheduled)))
            return found

        listing = self._runner.listing(segment, self._module, call.metadata)
        if listing is not None:
            held = read(listing.slots)
            found.listed = ListedView(held, listing.slots, scheduled, listing.evidence)

        block_size = self._cache.block_size(call.storage)
        readings = self._runner.readings(segment, self._module, call.metadata, block_size)
        for reading in itertools.islice(readings, None if is_thorough else 1):
            found.views.append(CacheView(read(reading.slots), reading.evidence))
        return found
