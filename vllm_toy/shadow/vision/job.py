"""How the checker turns the copies from one vision call into findings."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.integration.requests import Crop
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, rope_tensors
from vllm_toy.oracle.rope.spec import Grid, RopeSpec
from vllm_toy.shadow.jobs import JobResult, LayerJob
from vllm_toy.trace.parity import image_rows
from vllm_toy.trace.schema import Record, RowKey


@dataclass(kw_only=True)
class EncoderJob(LayerJob):
    spec: AttentionSpec  # The layer's, without this call's boundaries and rows.
    crops: list[Crop]  # One per image, or none if they are unknown.
    max_rows: int | None
    seed: int
    seq_lens: Tensor | None = None  # [sequences], with any padding, unless the call is one.
    # The rows of each image, in one sequence or in several. None: each sequence is an image.
    images: list[range] | None = None
    rope: RopeSpec | None = None
    # With `rope`: where an image's patches, taken row by row, stand among its rows.
    row_order: Callable[[Grid], Tensor] | None = None

    def run(self) -> Iterator[JobResult]:
        images = self.images or self._sequences()
        lengths = [len(image) for image in images]
        starts = [image.start for image in images]
        num_rows = len(self.tensors["query"])
        if self.rope is not None and self.row_order is not None:
            orders = [self.row_order(grid) for grid in self.rope.grids or ()]
            patches = torch.cat([start + x for start, x in zip(starts, orders, strict=True)])
            if (patches.diff() < 0).any():  # For the report's pictures.
                self.tensors["patch_order"] = torch.cat([order.argsort() for order in orders])
            tensors = rope_tensors(self.tensors, num_rows)
            real = {name: x[patches] for name, x in tensors.items()}
            rotation = Case(ROPE, real, self.rope, self.numbering)
            packed_starts = [0, *itertools.accumulate(lengths[:-1])]
            yield JobResult(self._judge(rotation, packed_starts), rotation)

        rows = None
        if sum(lengths) < num_rows or self.max_rows is not None:
            real_rows = torch.cat([torch.arange(image.start, image.stop) for image in images])
            rows = real_rows[sample_rows(lengths, self.max_rows, self.seed)]
        spec = dataclasses.replace(self.spec, seq_lens=self.seq_lens, rows=rows)
        attention = Case(ATTENTION, self.tensors, spec, self.numbering)
        yield JobResult(self._judge(attention, starts), attention, self._parity_rows(images))

    def _sequences(self) -> list[range]:
        lengths = [len(self.tensors["query"])] if self.seq_lens is None else self.seq_lens.tolist()
        edges = [0, *itertools.accumulate(lengths)]
        return [range(start, end) for start, end in itertools.pairwise(edges)]

    def _parity_rows(self, images: list[range]) -> dict[int, RowKey]:
        return {
            image.start + row: key
            for crop, image in zip(self.crops, images, strict=False)
            if crop.key
            for row, key in image_rows([(crop.key, len(image))]).items()
        }

    def _judge(self, case: Case, starts: list[int]) -> Record:
        """The record names the request whose image holds the worst row."""
        finding = case.judge()
        request = None
        if self.crops and finding.worst is not None:
            request = self.crops[bisect.bisect(starts, finding.worst.row) - 1].request
        record = self._record(case.op, finding, request)
        record.shared_with = tuple(sorted({crop.request for crop in self.crops} - {request}))
        return record
