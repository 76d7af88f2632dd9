"""Where a model runner puts a request's tokens, and how its KV cache is laid out."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_toy.compat.attention import cache_groups
from vllm_toy.compat.patching import wrap
from vllm_toy.shadow.requests import Requests, Segment

# Back ends whose cache is [blocks, kv_heads, block_size, K then V].
_PAGED_IMPLS = {"HostAttention", "FlashAttentionImpl", "TritonAttentionImpl"}


def slots_of(blocks: Tensor, block_size: int, length: int) -> Tensor:
    offsets = torch.arange(block_size, device=blocks.device)
    return (blocks[: -(-length // block_size), None].long() * block_size + offsets).flatten()[
        :length
    ]


class Layout(Protocol):
    def offset(self, segment: Segment, layer: Any, metadata: Any) -> int | None:
        """Where the segment starts among a call's flattened tokens, if it is in that call."""

    def last_token(self, segment: Segment) -> int:
        """The id of the token that a decode segment feeds in."""

    def can_read(self, layer: Any) -> bool: ...

    def read(self, layer: Any, cache: Any, slots: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        """K and V as stored, each `[slots, heads, D]`."""

    def scheduled_slots(self, segment: Segment, layer: Any) -> Tensor:
        """Where the scheduler put the request's tokens, up to the segment's end."""

    def kernel_slots(
        self, segment: Segment, layer: Any, cache: Any, metadata: Any
    ) -> Iterator[tuple[Tensor, str | None]]:
        """Where the kernel was told to read, then where it may have read instead, and why."""


class _Base:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._groups = cache_groups(runner)

    def _blocks(self, segment: Segment, layer: Any) -> tuple[list[int], int]:
        group, block_size = self._groups[layer.layer_name]
        return segment.request.blocks[group], block_size

    def scheduled_slots(self, segment: Segment, layer: Any) -> Tensor:
        blocks, block_size = self._blocks(segment, layer)
        return slots_of(torch.tensor(blocks), block_size, segment.end)

    def last_token(self, segment: Segment) -> int:
        return self._runner.requests[segment.request.id].get_token_id(segment.start)


class Packed(_Base):
    """vLLM's own runners: one call per step, with requests end to end in the runner's order."""

    def __init__(self, runner: Any, requests: Requests, preparer: str) -> None:
        super().__init__(runner)
        self._requests = requests
        self._batch: Any = None
        self._places: dict[str, tuple[int, int]] = {}
        wrap(runner, preparer, self._note_batch)

    def _note_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._batch = result if hasattr(result, "req_ids") else None
        self._places = {}
        return result

    def _place(self, segment: Segment) -> tuple[int, int]:
        """The segment's row in the batch, and its first token."""
        if not self._places:
            offset = 0
            for row, request_id in enumerate((self._batch or self._runner.input_batch).req_ids):
                self._places[request_id] = (row, offset)
                offset += self._requests.segments[request_id].length
        return self._places[segment.request.id]

    def offset(self, segment: Segment, layer: Any, metadata: Any) -> int:
        return self._place(segment)[1]

    def last_token(self, segment: Segment) -> int:
        if self._batch is None:
            return super().last_token(segment)
        return int(self._batch.input_ids[self._place(segment)[1]])

    def can_read(self, layer: Any) -> bool:
        return any(kind.__name__ in _PAGED_IMPLS for kind in type(layer.impl).__mro__)

    def read(self, layer: Any, cache: Tensor, slots: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        slots, block_size = slots.to(cache.device, non_blocking=True), cache.shape[2]
        # A corrupt table must not make our read fault on the device.
        entries = cache[(slots // block_size).clamp(0, len(cache) - 1), heads, slots % block_size]
        return entries[..., : layer.head_size], entries[..., layer.head_size :]

    def kernel_slots(
        self, segment: Segment, layer: Any, cache: Tensor, metadata: Any
    ) -> Iterator[tuple[Tensor, str | None]]:
        row, table, size = (
            self._place(segment)[0],
            metadata.block_table,
            (cache.shape[2], segment.end),
        )
        yield slots_of(table[row], *size), None
        in_order = torch.arange(table.shape[1])
        yield (
            slots_of(in_order, *size),
            "The kernel ignored its block table and read blocks 0, 1, 2, ...",
        )
        for other in dict.fromkeys((0, row - 1, row + 1)):
            if other != row and 0 <= other < len(self._places):
                yield (
                    slots_of(table[other], *size),
                    f"The kernel used the block table of batch row {other}, not {row}.",
                )


class Gaudi(_Base):
    """vllm-gaudi: a step takes several padded calls, whose metadata names no request."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._offsets: tuple[Any, dict[int, int]] = (None, {})

    def _blocks(self, segment: Segment, layer: Any) -> tuple[list[int], int]:
        blocks, block_size = super()._blocks(segment, layer)
        return [
            self._runner._resolve_block(block) for block in blocks
        ], block_size  # Defragmenting moves blocks.

    def offset(self, segment: Segment, layer: Any, metadata: Any) -> int | None:
        if self._offsets[0] is not metadata:  # One read from the device for all layers.
            slots = metadata.slot_mapping.cpu().flatten().tolist()
            self._offsets = (metadata, {slot: index for index, slot in enumerate(slots)})
        blocks, block_size = self._blocks(segment, layer)
        block, within = divmod(segment.start, block_size)
        return self._offsets[1].get(blocks[block] * block_size + within)

    def can_read(self, layer: Any) -> bool:
        return layer.kv_cache_dtype != "fp8_inc"

    def read(self, layer: Any, cache: Any, slots: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        slots = slots.clamp(0, len(cache[0]) - 1).to(cache[0].device)
        return cache[0].index_select(0, slots)[:, heads], cache[1].index_select(0, slots)[:, heads]

    def kernel_slots(
        self, segment: Segment, layer: Any, cache: Any, metadata: Any
    ) -> Iterator[tuple[Tensor, str | None]]:
        scheduled, block_size = (
            self.scheduled_slots(segment, layer),
            self._blocks(segment, layer)[1],
        )
        yield scheduled, None
        offset = self.offset(segment, layer, metadata)
        if metadata.block_list is None or offset is None or layer.sliding_window:
            return
        listed = metadata.block_list.cpu()
        if metadata.is_prompt:
            batch = len(metadata.seq_lens_tensor)
            row = offset // (metadata.slot_mapping.numel() // batch)
            context = slots_of(listed.view(batch, -1)[row], block_size, segment.start)
            slots = torch.cat([context, scheduled[segment.start :]])
        else:
            # The list may be in order of block id. Only the block that is partly used must be last.
            ours = metadata.block_groups.cpu() == offset
            usage, order = metadata.block_usage.cpu()[ours].sort(descending=True, stable=True)
            slots = slots_of(listed[ours][order], block_size, int(usage.double().sum()))
        if len(slots) == segment.end:
            yield (
                slots,
                "The metadata's block_list names other blocks than the scheduler gave the request.",
            )


def layout_for(runner: Any, requests: Requests) -> Layout | None:
    if not hasattr(runner, "kv_cache_config"):
        return None
    if hasattr(runner, "_resolve_block"):
        return Gaudi(runner)
    if type(runner).__module__.startswith("vllm.v1.worker."):
        preparer = "prepare_inputs" if hasattr(runner, "prepare_inputs") else "_prepare_inputs"
        return Packed(runner, requests, preparer)
    return None
