"""Copies what a layer's cache holds: to fill a history, and so that a fault in it can be named."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV, Cache
from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.runners import Runner
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.shadow.decoder.delivery import CacheWrite
from vllm_toy.shadow.decoder.history import LayerTask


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
    written: CacheWrite | None = None
    listed: ListedView | None = None
    views: list[CacheView] = field(default_factory=list)

    @property
    def num_histories(self) -> int:
        """How many of its parts are about as large as the request's history."""
        return len(self.views) + (self.listed is not None)


class CacheReader:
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
        """The call brought `received` for `rows`. Unless `is_thorough`, one view will do."""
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
