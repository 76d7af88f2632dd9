"""vLLM's own runners: one call per step, with requests end to end in the runner's order."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard
from vllm_toy.integration.requests import Segment
from vllm_toy.integration.runners.base import OnImages, Placement, Runner, SlotReading, slots_of


class PackedRunner(Runner):
    _batch: Any = None  # Only the V2 runner makes one for each step.
    _on_images: OnImages | None = None

    @classmethod
    def fits(cls, model_runner: object) -> bool:
        return type(model_runner).__module__.startswith("vllm.v1.worker.")

    def follow_calls(self, guard: Guard) -> None:
        place = guard(self._place)

        def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            prepared = original(*args, **kwargs)
            place(prepared)
            return prepared

        is_v2 = hasattr(self._runner, "prepare_inputs")
        wrap(self._runner, "prepare_inputs" if is_v2 else "_prepare_inputs", prepare)

    def _place(self, prepared: Any) -> None:
        self._batch = prepared if hasattr(prepared, "req_ids") else None
        batch = self._batch or self._runner.input_batch
        offset = 0
        for row, request_id in enumerate(batch.req_ids):
            self._placements[request_id] = Placement(row, offset)
            offset += self._requests.segments[request_id].length
        self._arrived = set(self._placements)

    def follow_images(self, guard: Guard, on_images: OnImages) -> None:
        self._on_images = on_images

    def begin_step(self, scheduler_output: Any) -> None:
        images = self._requests.images
        if images and self._on_images is not None:
            # The V2 runner leaves out what it still holds, even if that was scheduled again.
            held = getattr(self._runner.encoder_cache, "encoder_outputs", {})
            kept = held.keys() - set(scheduler_output.free_encoder_mm_hashes)
            self._on_images([image for image in images if image.identifier not in kept])

    def last_token(self, segment: Segment) -> int:
        if self._batch is None:
            return super().last_token(segment)
        offset = self._placements[segment.request.id].offset
        return int(self._batch.input_ids[offset])

    def _token_ids(self) -> Tensor:
        return self._runner.input_ids.gpu if self._batch is None else self._batch.input_ids

    def slot_mapping(self, layer: DecoderAttention, metadata: Any) -> Tensor | None:
        return get_forward_context().slot_mapping.get(layer.layer_name)

    def readings(
        self,
        segment: Segment,
        layer: DecoderAttention,
        metadata: Any,
        kernel_block_size: int | None,
    ) -> Iterator[SlotReading]:
        block_size = kernel_block_size or self.block_size(layer)
        table = getattr(metadata, "block_table", None)
        if table is None:  # FlashInfer keeps its tables inside its planned wrappers.
            yield SlotReading(self.scheduled_slots(segment, layer))
            return
        row = self._placements[segment.request.id].batch_row
        yield SlotReading(slots_of(table[row], block_size, segment.end))
        ignored = "The kernel ignored its block table and read blocks 0, 1, 2, ..."
        yield SlotReading(torch.arange(segment.end), (ignored,))
        for other in dict.fromkeys((0, row - 1, row + 1)):
            if other != row and 0 <= other < len(self._placements):
                mixed_up = f"The kernel used the block table of batch row {other}, not {row}."
                yield SlotReading(slots_of(table[other], block_size, segment.end), (mixed_up,))
