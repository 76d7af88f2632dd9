"""How the checker turns the copies from one vision call into findings."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from vllm_toy.integration.requests import Crop
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, rope_tensors
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.shadow.jobs import Checked, Job
from vllm_toy.trace.parity import image_rows
from vllm_toy.trace.schema import Record


@dataclass(kw_only=True)
class VisionJob(Job):
    spec: AttentionSpec  # The layer's, without this call's boundaries and rows.
    crops: list[Crop]  # One per sequence, or none if they are unknown.
    max_rows: int | None
    seed: int
    seq_lens: Tensor | None = None  # [sequences], unless the call is one sequence.
    padded: bool = False  # The last of `seq_lens` is padding.
    rope: RopeSpec | None = None

    def run(self) -> Iterator[Checked]:
        lengths = self._real_lengths()
        if self.rope is not None:
            real = rope_tensors(self.tensors, sum(lengths))
            rotation = Case(ROPE, real, self.rope, self.numbering)
            yield Checked(self._judge(rotation, lengths), rotation)

        rows = None
        if self.padded or self.max_rows is not None:
            rows = sample_rows(lengths, self.max_rows, self.seed)
        spec = dataclasses.replace(self.spec, seq_lens=self.seq_lens, rows=rows)
        attention = Case(ATTENTION, self.tensors, spec, self.numbering)
        crops = zip(self.crops, lengths, strict=False)
        keys = [(crop.key, length) for crop, length in crops if crop.key]
        yield Checked(self._judge(attention, lengths), attention, image_rows(keys))

    def _real_lengths(self) -> list[int]:
        if self.seq_lens is None:
            return [len(self.tensors["query"])]
        lengths = self.seq_lens.tolist()
        return lengths[:-1] if self.padded else lengths

    def _judge(self, case: Case, lengths: list[int]) -> Record:
        """The record names the request whose image holds the worst row."""
        finding = case.judge()
        request = None
        if self.crops and finding.worst is not None:
            ends = list(itertools.accumulate(lengths))
            request = self.crops[bisect.bisect(ends, finding.worst.row)].request
        return self._record(case.op, finding, request)
