"""The tap on a layer of a tower that we know, ours or stock."""

import random

import torch
from torch import Tensor

from vllm_toy.integration.towers import Grid, Tower, TowerLayer
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.tap import VisionTap
from vllm_toy.trace.schema import Layer


class TowerTap(VisionTap):
    """Boundaries and positions come from the image sizes."""

    def __init__(self, layer: Layer, tower: Tower, parts: TowerLayer, spec: AttentionSpec) -> None:
        super().__init__(layer, parts.head_size, spec, parts.projection)
        self._tower = tower
        self._parts = parts
        self._calls: list[list[Grid]] = []  # The images of each call still to come.

    def install(self, context: Context) -> None:
        super().install(context)
        self._tower.follow_images(context.guard, self._note_calls)
        self._tower.follow_layer(self._parts, context.guard, self)

    def _note_calls(self, calls: list[list[Grid]]) -> None:
        self._calls = calls
        if not self._context.budget.unlimited:  # One call is checked, and not always the first.
            self._calls_to_skip = random.Random(self.turns).randrange(len(calls))

    def on_projected(self, query: Tensor, key: Tensor, value: Tensor) -> Account | None:
        grids = self._calls.pop(0)
        lengths = self._tower.seq_lens(grids)
        job = self._open(query, len(lengths))
        if job is None:
            return None
        padding = len(query) - sum(lengths)
        job.padded = padding > 0
        job.seq_lens = torch.tensor([*lengths, padding] if padding else lengths)
        job.rope = self._tower.rope(grids)
        job.tensors["grids"] = torch.tensor(grids)
        self._keep("query_before_rope", query)
        self._keep("key_before_rope", key)
        self._keep("value", value)
        return "vision"

    def on_rotated(self, query: Tensor, key: Tensor) -> Account:
        self._keep("query", query)
        self._keep("key", key)
        return "vision"

    def on_attended(self, output: Tensor) -> Account:
        self._keep("output", output)
        return "vision"
