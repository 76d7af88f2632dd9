"""vllm-gaudi's runner: a step takes several padded calls, each all prefill or all decode."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.caches import Cache
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard
from vllm_toy.integration.requests import Segment
from vllm_toy.integration.runners.base import OnImages, Placement, Runner, SlotReading, slots_of

_OTHER_BLOCKS = "The metadata's {} names other blocks than the scheduler gave the request."


class _GaudiCall(NamedTuple):
    token_ids: Tensor  # [rows, width], or [width] in a pooling model. It identifies the call.
    request_ids: Sequence[str]
    sampled_ids: Sequence[str] = ()  # Those that get logits. A prompt's early chunks do not.


class GaudiRunner(Runner):
    _calls: Sequence[_GaudiCall] = ()
    _call: _GaudiCall  # The one under way.

    @classmethod
    def fits(cls, model_runner: object) -> bool:
        return hasattr(model_runner, "_resolve_block")

    def follow_calls(self, guard: Guard) -> None:
        runner = self._runner
        note_calls = guard(self._note_pooling if runner.is_pooling_model else self._note_generation)
        enter = guard(self._enter)

        def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            prepared = original(*args, **kwargs)
            note_calls(prepared)
            return prepared

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            enter(kwargs)
            return original(*args, **kwargs)

        suffix = "_for_pooling" if runner.is_pooling_model else ""
        wrap(runner, f"_prepare_inputs{suffix}", prepare, "scheduler_output")
        wrap(runner.model, "forward", forward)

    def _note_generation(self, prepared: Any) -> None:
        (prefills, dummy_prefills), (decode, dummy_decode) = prepared
        calls = list(
            map(_GaudiCall, prefills.token_ids, prefills.request_ids, prefills.logits_requests)
        )
        if decode.num_decodes:
            request_ids = self._runner.input_batch.req_ids[: decode.num_decodes]
            calls.append(_GaudiCall(decode.token_ids, request_ids, request_ids))
        # These keep data-parallel ranks in step.
        if dummy_prefills is not None:
            calls += [_GaudiCall(token_ids, ()) for token_ids in dummy_prefills.token_ids]
        if dummy_decode is not None:
            calls.append(_GaudiCall(dummy_decode.token_ids, ()))
        self._calls = calls
        self._arrived = set()

    def _note_pooling(self, prepared: Any) -> None:
        self._calls = [
            _GaudiCall(token_ids, [request_id]) for request_id, token_ids, *_ in prepared
        ]
        self._arrived = set()

    def _enter(self, arguments: dict[str, Any]) -> None:
        self._placements = {}
        for call in self._calls:
            if call.token_ids is arguments["input_ids"]:
                return self._place(call)
        self._arrived = None  # It may hold any request, so none is known to be left out.
        raise UnsupportedError("vllm-gaudi called the model with inputs that it had not prepared")

    def _place(self, call: _GaudiCall) -> None:
        self._call = call
        if self._arrived is not None:
            self._arrived.update(call.request_ids)
        width = call.token_ids.shape[-1]
        is_merged = call.token_ids.numel() == width  # One row holds all requests, end to end.
        if width == 1:  # In decode, each request has as many rows as the one with most drafts.
            lengths = (self._requests.segments[name].length for name in call.request_ids)
            width = max(lengths, default=1)
        offset = 0
        for row, request_id in enumerate(call.request_ids):
            self._placements[request_id] = Placement(row, offset)
            offset += self._requests.segments[request_id].length if is_merged else width

    def _token_ids(self) -> Tensor:
        return self._call.token_ids.flatten()

    def logits_row(self, segment: Segment) -> int | None:
        if self.placement(segment) is None or segment.request.id not in self._call.sampled_ids:
            return None
        return self._call.sampled_ids.index(segment.request.id)

    @property
    def stalls_for_metadata(self) -> bool:
        return not self._runner.model_config.enforce_eager

    def follow_images(self, guard: Guard, on_images: OnImages) -> None:
        @guard
        def announce(request_ids: list[str]) -> None:
            # Whatever was scheduled, it encodes every image of these requests that it lacks.
            held = self._runner.encoder_cache
            images = [image for name in request_ids for image in self._requests[name].images]
            on_images([image for image in images if image.identifier not in held])

        def encode(original: Callable[..., Any], scheduler_output: Any, req_ids: list[str]) -> Any:
            announce(req_ids)
            return original(scheduler_output, req_ids)

        wrap(self._runner, "_execute_mm_encoder", encode, "scheduler_output", "req_ids")

    def _blocks(self, segment: Segment, layer: DecoderAttention) -> list[int]:
        # Defragmenting moves blocks.
        return [self._runner._resolve_block(block) for block in super()._blocks(segment, layer)]

    def cache_layout(self, layer: DecoderAttention) -> type[Cache] | None:
        return None if self._runner.is_pooling_model else super().cache_layout(layer)

    def slot_mapping(self, layer: DecoderAttention, metadata: Any) -> Tensor | None:
        # A pooling model never reads what it writes, and is not given the scheduler's slots.
        return None if self._runner.is_pooling_model else metadata.slot_mapping.flatten()

    def readings(
        self,
        segment: Segment,
        layer: DecoderAttention,
        metadata: Any,
        kernel_block_size: int | None,
    ) -> Iterator[SlotReading]:
        scheduled = self.scheduled_slots(segment, layer)
        has_context = metadata.is_prompt and segment.start and metadata.block_list is not None
        # Gemma 4's window layers get only the last of their blocks.
        if has_context and not _listed_window(layer, metadata):
            # A request with a context has its call to itself.
            context = slots_of(metadata.block_list.cpu(), self.block_size(layer), segment.start)
            slots = torch.cat([context, scheduled[segment.start :]])
            if len(slots) == segment.end and not torch.equal(slots, scheduled):
                yield SlotReading(slots, (_OTHER_BLOCKS.format("block_list"),))
        yield SlotReading(scheduled)

    def listing(
        self, segment: Segment, layer: DecoderAttention, metadata: Any
    ) -> SlotReading | None:
        if metadata.is_prompt or segment.length > 1:
            return None
        window = _listed_window(layer, metadata)
        prefix = "window_" if window else ""
        block_size = self.block_size(layer)
        row = self._placements[segment.request.id].offset
        is_ours = getattr(metadata, f"{prefix}block_groups").cpu() == row
        blocks = getattr(metadata, f"{prefix}block_list").cpu()[is_ours]
        usage = getattr(metadata, f"{prefix}block_usage").cpu()[is_ours]
        is_used = torch.arange(block_size) < usage[:, None].float()
        listed = slots_of(blocks, block_size, is_used.numel())[is_used.flatten()]

        scheduled = self.scheduled_slots(segment, layer)
        visible = scheduled[-window:] if window else scheduled
        if _are_same(listed, visible):
            return None
        last_blocks = scheduled[::block_size][-len(blocks) :] // block_size
        last_slots = scheduled[torch.isin(scheduled // block_size, last_blocks)]
        lacks_blocks = not window and len(last_slots) != segment.end
        if lacks_blocks or not _are_same(blocks, last_blocks):
            evidence = _OTHER_BLOCKS.format(f"{prefix}block_list")
        elif not _are_same(listed, last_slots):
            evidence = (
                f"The metadata's {prefix}block_usage does not match the request's blocks: "
                f"it marks {len(listed)} slots as used, and they hold {len(last_slots)} tokens."
            )
        else:
            evidence = (
                f"vllm-gaudi's decode window is made of whole blocks: the last {len(blocks)} of "
                f"{block_size} slots hold {len(listed)} keys, and the window is {len(visible)}."
            )
        return SlotReading(listed, (evidence,))


def _listed_window(layer: DecoderAttention, metadata: Any) -> int | None:
    """The layer's window, if the metadata lists its blocks apart from the others."""
    if layer.sliding_window and metadata.window_block_list is not None:
        return layer.sliding_window
    return None


def _are_same(numbers: Tensor, others: Tensor) -> bool:
    """In any order: contiguous paged attention lists blocks by their id."""
    return sorted(numbers.tolist()) == sorted(others.tolist())
