"""The tap on a layer of a tower that we know, ours or stock."""

import random

import torch
from torch import Tensor

from vllm_toy.integration.requests import Crop
from vllm_toy.integration.towers import ImageFrame, Tower, TowerCall, TowerLayer
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.job import EncoderJob
from vllm_toy.shadow.vision.tap import EncoderTap
from vllm_toy.trace.schema import Layer


class TowerTap(EncoderTap):
    """Boundaries, windows and positions come from the image sizes and the configuration."""

    def __init__(self, layer: Layer, tower: Tower, parts: TowerLayer, spec: AttentionSpec) -> None:
        super().__init__(layer, parts.head_size, spec, parts.projection)
        self._tower = tower
        self._parts = parts
        self._calls: list[TowerCall] = []  # Those still to come.
        self._crops_by_item: list[Crop] = []  # Of the tower's present inputs.

    def install(self, context: Context) -> None:
        super().install(context)
        self._tower.follow_images(context.guard, self._note_calls)
        self._tower.follow_layer(self._parts, context.guard, self)

    def _note_calls(self, calls: list[TowerCall]) -> None:
        self._calls = calls
        items = {frame.item for call in calls for frame in call.frames}
        self._crops_by_item = self._next_crops(len(items))
        if calls and not self._context.budget.unlimited:
            # One call is checked, and not always the first.
            self._calls_to_skip = random.Random(self.turns).randrange(len(calls))

    def _crop_of(self, frame: ImageFrame) -> Crop:
        crop = self._crops_by_item[frame.item]
        return (
            crop._replace(key=f"{crop.key}.{frame.number}") if crop.key and frame.number else crop
        )

    def on_projected(self, query: Tensor, key: Tensor, value: Tensor) -> Account | None:
        if not self._calls:  # The model went past the tower's entrance. `settle` counts that.
            return None
        call = self._calls.pop(0)
        crops = [self._crop_of(frame) for frame in call.frames] if self._crops_by_item else []
        job = self._open(query, crops, len(call.frames))
        if job is None:
            return None
        self._lay_out(job, call, len(query))
        stage = "" if job.rope is None else "_before_rope"
        self._keep(f"query{stage}", query)
        self._keep(f"key{stage}", key)
        self._keep("value", value)
        return "vision"

    def _lay_out(self, job: EncoderJob, call: TowerCall, num_rows: int) -> None:
        """Padding makes sequences of its own, whose rows are not judged."""
        grids = [frame.grid for frame in call.frames]
        seq_lens: list[int] = []
        job.images = []
        start = 0
        for count, grid in enumerate(grids, start=1):
            lengths = self._tower.seq_lens(self._parts, grid)
            end = start + sum(lengths)
            job.images.append(range(start, end))
            is_padded = call.pads_each or count == len(grids)
            start = max(end, num_rows * count // len(grids)) if is_padded else end
            seq_lens += [*lengths, start - end] if start > end else lengths
        job.seq_lens = torch.tensor(seq_lens)
        job.rope = self._tower.rope(grids)
        job.row_order = self._tower.row_order
        # The report draws images only if nothing stands between them.
        has_gaps = call.pads_each and len(grids) > 1
        job.tensors["grids"] = torch.tensor(grids)[: 0 if has_gaps else None]

    def on_rotated(self, query: Tensor, key: Tensor) -> Account:
        self._keep("query", query)
        self._keep("key", key)
        return "vision"

    def on_attended(self, output: Tensor) -> Account:
        self._keep("output", output)
        return "vision"
