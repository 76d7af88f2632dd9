"""Checks of an encoder's attention: which layers to check, what to copy, and how it is judged.

A known vision tower is checked against its configuration. Any other encoder, of images or sound, is
checked through vLLM's encoder attention. Both pay from the account "vision".
"""

import bisect
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import EncoderAttention
from vllm_toy.integration.requests import Crop, EncoderInput
from vllm_toy.integration.towers import ImageFrame, Tower, TowerCall, TowerLayer
from vllm_toy.oracle.attention.op import ATTENTION, ATTENTION_TENSORS
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, rope_tensors
from vllm_toy.oracle.rope.spec import Grid, RopeSpec
from vllm_toy.shadow.budget import Account, TimeBudget
from vllm_toy.shadow.checker import JobResult, LayerJob
from vllm_toy.shadow.context import SAMPLED_ROWS, Context, LinearOutput, projected_rows, turn_of
from vllm_toy.trace.parity import image_rows
from vllm_toy.trace.schema import Layer, Plan, Record, RowKey, Skip

# What a sampled check copies of each tensor, unless a single head is larger.
_TENSOR_BYTES = 2**21
# Q and K before and after RoPE, V and the output.
_TENSORS_PER_JOB = 6
_CHECKS_PER_STEP = 4


@dataclass(kw_only=True)
class EncoderJob(LayerJob):
    """Turns the copies from one call of an encoder layer into findings."""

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
        """Judge the case. The record names the request whose image holds the worst row."""
        finding = case.judge()
        request = None
        if self.crops and finding.worst is not None:
            request = self.crops[bisect.bisect(starts, finding.worst.row) - 1].request
        record = self._record(case.op, finding, request)
        record.shared_with = tuple(sorted({crop.request for crop in self.crops} - {request}))
        return record


class EncoderTap:
    """The tap on one encoder layer. It fills one job at a time, for the heads whose turn it is.

    A job opens where Q, K and V appear, and closes at the output projection.
    """

    def __init__(
        self, layer: Layer, head_size: int, spec: AttentionSpec, projection: nn.Module | None
    ) -> None:
        self.layer = layer
        self.turns = 0
        self._head_size = head_size
        self._spec = spec
        self._projection = projection
        self._is_wanted = False
        self._is_awaited = False  # A check was planned, and the layer has not been called yet.
        self._crops: list[Crop] = []  # Those of the calls still to come.
        self._owed: Set[str] = frozenset()  # The requests whose every call is to be checked.
        self._calls_to_skip = 0
        self._job: EncoderJob | None = None
        self._heads = slice(0)  # Those of the open job.

    def install(self, context: Context) -> None:
        self._context = context
        if self._projection is not None:
            self._projection.register_forward_hook(context.guard(self._add_projection))

    def expect(self, is_wanted: bool, crops: list[Crop], owed: Set[str]) -> None:
        """Prepare for the step's calls, which will hold `crops`."""
        self.settle()
        self._is_wanted = is_wanted
        self._crops = crops
        self._owed = owed
        # Audio goes to another tower.
        self._is_awaited = (is_wanted or bool(owed)) and bool(crops)

    def settle(self, has_failed: bool = False) -> None:
        """Count a check that was planned and not made. Call it after the encoder has run."""
        if self._is_awaited:
            self._context.checker.skip(Skip.STEP_FAILED if has_failed else Skip.NOT_CALLED)
        self._is_awaited = False
        self._is_wanted = False
        self._owed = frozenset()
        self._close(has_failed)

    def _next_crops(self, count: int) -> list[Crop]:
        """The next `count` crops, or none if the scheduler did not announce as many."""
        crops = self._crops[:count]
        self._crops = self._crops[count:]
        return crops if len(crops) == count else []

    def _open(
        self, query: Tensor, crops: list[Crop], num_images: int, group: int = 1
    ) -> EncoderJob | None:
        """Start a job for `query`, `[N, H, D]`, if this call is to be checked.

        `group` query heads share a KV head.
        """
        self._close()
        self._is_awaited = False
        self._calls_to_skip -= 1
        is_unlimited = self._context.budget.unlimited
        # A call whose images are unknown may hold any request's.
        owed = self._owed & {crop.request for crop in crops} if crops else self._owed
        for request in owed:
            self._context.checker.plan(Plan(request, vision_checks=1), is_asked=not is_unlimited)
        if not owed and (not self._is_wanted or self._calls_to_skip >= 0):
            return None

        num_groups = query.shape[1] // group
        group_bytes = query.nbytes // num_groups
        fitting = num_groups if is_unlimited else _TENSOR_BYTES // group_bytes
        groups = turn_of(num_groups, fitting, self.turns)
        tensor_bytes = group_bytes * (groups.stop - groups.start)
        if not self._context.checker.admits(_TENSORS_PER_JOB * tensor_bytes):
            return None

        self._is_wanted = is_unlimited
        self._heads = slice(groups.start * group, groups.stop * group)
        first_head = self.layer.first_head + self._heads.start
        self._job = EncoderJob(
            layer=self.layer,
            phase="audio" if self.layer.kind == "audio" else "vision",
            numbering=Numbering(first_head, first_head // group),
            spec=self._spec,
            crops=crops,
            max_rows=None if is_unlimited or owed else SAMPLED_ROWS + 2 * num_images,
            seed=self.turns,
            is_asked=bool(owed) and not is_unlimited,
        )
        return self._job

    def _keep(self, name: str, x: Tensor) -> None:
        """Copy the checked heads of `x`, which is `[..., H, D]` or `[..., H * D]`."""
        if self._job is not None:
            by_head = x.reshape(-1, self.layer.num_heads, self._head_size)
            self._job.tensors[name] = to_host(by_head[:, self._heads])

    def _add_projection(
        self, module: nn.Module, args: object, output: LinearOutput
    ) -> Account | None:
        if self._job is None:
            return None
        projected = projected_rows(output)
        if self._context.budget.unlimited or projected.nbytes <= 2 * _TENSOR_BYTES:
            self._job.tensors["projected"] = to_host(projected)
        self._close()
        return "vision"

    def _close(self, has_failed: bool = False) -> None:
        job = self._job
        if job is None:
            return
        self._job = None
        if not job.tensors.keys() >= set(ATTENTION_TENSORS):
            self._context.checker.skip(Skip.STEP_FAILED if has_failed else Skip.ERROR)
        elif self._context.checker.submit(job):
            self.turns += 1


class TowerTap(EncoderTap):
    """The tap on a layer of a known tower, ours or stock.

    Boundaries, windows and positions come from the image sizes and the configuration.
    """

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
        """Give the job its sequences and RoPE. Padding makes sequences whose rows go unjudged."""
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


class GenericEncoderTap(EncoderTap):
    """The tap on an `MMEncoderAttention` of an unknown encoder.

    Sequence boundaries have to come from the kernel's arguments.
    """

    def __init__(
        self,
        layer: Layer,
        module: EncoderAttention,
        spec: AttentionSpec,
        projection: nn.Module | None,
    ) -> None:
        spec = dataclasses.replace(spec, scale=module.scale)
        super().__init__(layer, module.head_size, spec, projection)
        self._module = module

    def install(self, context: Context) -> None:
        super().install(context)
        on_inputs = context.guard(lambda module, args, kwargs: self._copy_inputs(*args, **kwargs))
        self._module.register_forward_pre_hook(on_inputs, with_kwargs=True)
        self._module.register_forward_hook(context.guard(self._copy_output))

    def _copy_inputs(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: object = None,
        sequence_lengths: Tensor | None = None,
    ) -> Account | None:
        """Open a job with the kernel's inputs, each `[B, L, H, D]` or `[B, L, H * D]`."""
        module = self._module
        # FlashInfer's cu_seqlens count elements, and it gets the lengths as well.
        lengths = sequence_lengths
        if lengths is None and cu_seqlens is not None:
            lengths = cu_seqlens.diff()
        is_cross_attention = key.shape[1] != query.shape[1]
        if is_cross_attention:  # It does not pack, so one entry stands for all.
            query, key, value = (x[:1] for x in (query, key, value))

        batch, length = query.shape[:2]
        num_sequences = batch * (1 if lengths is None else lengths.numel())
        group = module.num_heads // module.num_kv_heads
        by_head = query.reshape(-1, module.num_heads, module.head_size)
        job = self._open(by_head, self._next_crops(num_sequences), num_sequences, group)
        if job is None:
            return None

        self._keep("query", query)
        kv_heads = slice(self._heads.start // group, self._heads.stop // group)
        kv_shape = (-1, module.num_kv_heads, module.head_size)
        job.tensors["key"] = to_host(key.reshape(kv_shape)[:, kv_heads])
        job.tensors["value"] = to_host(value.reshape(kv_shape)[:, kv_heads])
        if not is_cross_attention:
            lengths = torch.tensor([length]) if lengths is None else lengths.flatten()
            job.seq_lens = to_host(lengths.repeat(batch))
        return "vision"

    def _copy_output(self, module: nn.Module, args: object, output: Tensor) -> Account | None:
        if self._job is None:
            return None
        num_rows = len(self._job.tensors["query"])
        by_head = output.reshape(-1, self._module.num_heads, self._module.head_size)
        self._keep("output", by_head[:num_rows])
        if self._projection is None:
            self._close()
        return "vision"


def plan_encoders(
    taps: Sequence[EncoderTap],
    images: list[EncoderInput],
    budget: TimeBudget,
    is_split: bool = False,
    in_full: Set[str] = frozenset(),
) -> None:
    """Choose which encoder layers to check in a step with images, the least-checked first.

    Every layer's first check is paid for later. If ranks split the images between them, we cannot
    tell which ones this rank gets. Every call with an image of a request in `in_full` is checked,
    in every layer and row.
    """
    if not images:
        return
    crops = [] if is_split else [crop for image in images for crop in image.crops]
    owed = {crop.request for image in images for crop in image.crops if crop.request in in_full}
    affordable = min(_CHECKS_PER_STEP, budget.affordable_checks("vision"))
    for index, tap in enumerate(sorted(taps, key=lambda tap: tap.turns)):
        is_wanted = budget.unlimited or index < affordable or not tap.turns
        tap.expect(is_wanted, crops, owed)
