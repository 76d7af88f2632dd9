"""The taps on one decoder layer: its attention and, in eager mode, its RoPE and projection."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vllm_toy.integration.attention import LayerFormula
from vllm_toy.integration.caches import KV, Cache, has_known_quantisation, scales_of
from vllm_toy.integration.capture import Capture, KernelCall
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.requests import DecoderPhase, Segment
from vllm_toy.integration.rotary import RotarySite
from vllm_toy.integration.runners import Runner
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.rope.op import ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.checker import LayerJob
from vllm_toy.shadow.context import SAMPLED_ROWS, Context, LinearOutput, projected_rows
from vllm_toy.shadow.decoder.cache import CacheReader, QuantisedCache, SlotMapping
from vllm_toy.shadow.decoder.expected import RopeReference
from vllm_toy.shadow.decoder.history import LayerTask, PlacedTask, Progress
from vllm_toy.shadow.decoder.job import DecoderJob, DroppedJob
from vllm_toy.trace.schema import Layer, Skip

_QueryAndKey = Sequence[Tensor | None]


class _Arrival(NamedTuple):
    place: PlacedTask
    # K and V of the segment, and of its checked rows. None if the call has or keeps none.
    new: KV | None
    checked: KV | None = None


class DecoderTap:
    """Carries out a step's tasks around one attention kernel, and makes a job of each check."""

    def __init__(
        self,
        module: DecoderAttention,
        layer: Layer,
        first_kv_head: int,
        formula: LayerFormula,
        runner: Runner,
        capture: Capture,
        projection: nn.Module | None,
    ) -> None:
        self.module = module
        self.layer = layer
        self.group = module.num_heads // module.num_kv_heads
        self.bytes_per_kv_head = (module.head_size + module.head_size_v) * formula.dtype.itemsize
        self.tasks: dict[str, LayerTask] = {}  # By request, for the step under way.
        self.turns: Counter[DecoderPhase] = Counter()
        self.rope: RopeReference | None = None  # The rotary tap sets it.
        self._first_kv_head = first_kv_head
        self.formula = formula
        self.runner = runner
        self.capture = capture
        self._projection = projection
        self._arrivals: list[_Arrival] = []  # In the call under way.
        self.cache: Cache | None = None
        self._reader: CacheReader | None = None
        layout = runner.cache_layout(module)
        if layout is not None:
            self.cache = layout(module, formula.dtype, formula.spec.cache_dtype)
            self._reader = CacheReader(module, runner, self.cache)

    def install(self, context: Context) -> None:
        self._context = context
        self._projection_tap = ProjectionTap(self._projection, context)
        self.on_inputs = context.guard(self._copy_inputs)
        self.on_output = context.guard(self._finish)
        self.capture.install(self)

    def wants_call(self) -> bool:
        return bool(self.tasks)

    def wanted_tokens(self) -> list[slice]:
        places = self.placed_tasks()
        checked = [place.rows for place in places if place.task.rows is not None]
        whole = checked + [place.tokens for place in places]
        return [*map(_last_sampled, checked), *sorted(whole, key=lambda run: run.stop - run.start)]

    def can_join(self, segment: Segment) -> bool:
        """Whether a history could begin with this segment."""
        return segment.start == 0 or self._reader is not None

    def query_heads(self, kv_heads: slice) -> slice:
        """The query heads that share these KV heads."""
        return slice(kv_heads.start * self.group, kv_heads.stop * self.group)

    def placed_tasks(self) -> list[PlacedTask]:
        """The tasks whose tokens are in the call under way."""
        found = []
        for task in self.tasks.values():
            placement = self.runner.placement(task.segment)
            if placement is not None:
                found.append(PlacedTask(task, placement.offset))
        return found

    def report_dropped(self, segment: Segment, num_arrived: int = 0) -> None:
        """Report that the segment's tokens after the first `num_arrived` reached no call."""
        job = DroppedJob(
            layer=self.layer,
            phase=segment.phase,
            numbering=Numbering(self.layer.first_head),
            request=segment.request.label,
            positions=range(segment.start + num_arrived, segment.end),
        )
        self._context.checker.submit(job)

    def end_step(self, left_out: Container[Segment]) -> None:
        """Count the checks that were planned and not made."""
        tasks = self.tasks
        if not tasks:
            return
        self.tasks = {}
        has_failed = any(task.segment.request.had_failed_step for task in tasks.values())
        for task in tasks.values():
            if has_failed and task.progress is not Progress.SETTLED:
                self._skip(task, Skip.STEP_FAILED)
            elif task.progress is Progress.ARRIVED:
                self._skip(task, Skip.ERROR)
            elif task.progress is Progress.PLANNED:
                self._skip(task, Skip.NO_TOKENS if task.segment in left_out else Skip.NOT_CALLED)
        self._projection_tap.end_step(has_failed)

    def _skip(self, task: LayerTask, reason: Skip) -> None:
        task.progress = Progress.SETTLED
        if task.rows is not None:
            self._context.checker.skip(reason)

    def _copy_inputs(self, call: KernelCall) -> Account:
        self._arrivals = []
        for place in self._admit(call):
            self._fit_rows(place, call)
            self._arrivals.append(self._arrive(place, call))
        return _account(self._arrivals)

    def _fit_rows(self, place: PlacedTask, call: KernelCall) -> None:
        """Cut a check down to the rows that a graph has kept."""
        task = place.task
        if task.rows is None or call.holds(place.rows):
            return
        self._context.checker.skip(Skip.NO_ROOM)
        task.rows = task.rows[-SAMPLED_ROWS:] if call.holds(_last_sampled(place.rows)) else None

    def _arrive(self, place: PlacedTask, call: KernelCall) -> _Arrival:
        task = place.task
        kv_heads = task.history.kv_heads
        new = call.copy_new_kv(place.tokens, kv_heads) if call.holds(place.tokens) else None
        if task.rows is None:
            return _Arrival(place, new)
        task.tensors["query"] = call.copy_query(place.rows, self.query_heads(task.kv_heads))
        if new is None:
            return _Arrival(place, None, call.copy_new_kv(place.rows, kv_heads))
        rows = slice(task.rows.start, task.rows.stop)
        return _Arrival(place, new, KV(new.key[rows], new.value[rows]))

    def _admit(self, call: KernelCall) -> list[PlacedTask]:
        """The tasks that this call lets us carry out."""
        num_tokens = call.num_tokens
        admitted = []
        for place in self.placed_tasks():
            task = place.task
            if task.progress is not Progress.PLANNED:
                self._skip(task, Skip.CALLED_AGAIN)
            elif place.tokens.stop > num_tokens:
                self.report_dropped(task.segment, max(0, num_tokens - place.offset))
                self._skip(task, Skip.NO_TOKENS)
            elif not call.has_keys and self._reader is None:
                self._skip(task, Skip.NO_HISTORY)
            elif not call.holds(place.tokens) and self._reader is None:
                self._skip(task, Skip.NO_ROOM)
            elif task.segment.overshoot and not (call.has_keys and call.holds(place.tokens)):
                # Where these tokens stand in the cache is not known yet.
                self._skip(task, Skip.NO_ROOM if call.has_keys else Skip.NO_HISTORY)
            else:
                task.progress = Progress.ARRIVED
                admitted.append(place)
        return admitted

    def _finish(self, call: KernelCall) -> Account:
        arrivals = self._arrivals
        self._arrivals = []
        for arrival in arrivals:
            task = arrival.place.task
            self._extend_history(task, arrival.new, call)
            if task.rows is not None and self._context.checker.admits(2 * task.history.nbytes):
                self._check(arrival, task.rows, call)
            task.progress = Progress.SETTLED
        return _account(arrivals)

    def _extend_history(self, task: LayerTask, new: KV | None, call: KernelCall) -> None:
        needed = task.segment.end if new is None else task.segment.start
        if task.history.length < needed:
            assert self._reader is not None
            self._reader.catch_up(task, needed, call)
        if new is not None:
            task.history.append(new)

    def _check(self, arrival: _Arrival, rows: range, call: KernelCall) -> None:
        place = arrival.place
        task = place.task
        job = self._job(task, rows)
        job.tensors["output"] = call.copy_output(place.rows, self.query_heads(task.kv_heads))
        job.slot_mapping = self._slot_mapping(place, call)
        job.quantised = self._quantised(task, call)
        if self._reader is not None:
            # Guessing what else the kernel read is worth its cost only where something is amiss.
            is_suspect = self.layer.name in self._context.checker.suspects
            is_thorough = self._context.budget.unlimited or is_suspect
            job.cache = self._reader.evidence(task, rows, arrival.checked, call, is_thorough)
        self._projection_tap.submit(job, place.rows)

    def _slot_mapping(self, place: PlacedTask, call: KernelCall) -> SlotMapping | None:
        slot_mapping = self.runner.slot_mapping(self.module, call.metadata)
        if slot_mapping is None:
            return None
        segment = place.task.segment
        scheduled = self.runner.scheduled_slots(segment, self.module)[segment.start :]
        return SlotMapping(segment.start, scheduled, to_host(slot_mapping[place.tokens]))

    def _job(self, task: LayerTask, rows: range) -> DecoderJob:
        segment = task.segment
        request = segment.request
        history = task.history
        positions = range(segment.start + rows.start, segment.start + rows.stop)
        if request.tokens and len(request.tokens) == segment.start:
            request.tokens.append(self.runner.last_token(segment))
        return DecoderJob(
            layer=self.layer,
            phase=segment.phase,
            numbering=Numbering(
                head=self.layer.first_head + self.query_heads(task.kv_heads).start,
                kv_head=self._first_kv_head + history.kv_heads.start,
                row=positions.start,
            ),
            tensors=dict(task.tensors),
            spec=self._spec(task, positions.start),
            rope=self._rotations(task, positions),
            request=request.label,
            history="cache" if history.from_cache else "own",
            keys=tuple(history.keys),
            values=tuple(history.values),
            history_bytes=history.nbytes,
            num_cached=segment.start,
            parity=segment.parity_rows() if request.tokens else None,
            images=self.formula.image_runs(request),
            overshoot=segment.overshoot,
            built=self.formula.built,
            other_windows=self.formula.other_windows,
            is_asked=task.is_asked,
        )

    def _rotations(self, task: LayerTask, positions: range) -> list[RopeSpec]:
        """The rotations that would be right. Empty if RoPE is not checked here."""
        if self.rope is None:
            return []
        if not all(name in task.tensors for name in ROPE_TENSORS):
            self._context.checker.skip(Skip.NO_ROTATION)
            return []
        specs = self.rope.specs(task.segment, positions)
        if specs is None:
            self._context.checker.skip(Skip.NO_POSITIONS)
        return specs or []

    def _quantised(self, task: LayerTask, call: KernelCall) -> QuantisedCache | None:
        cache_dtype = self.formula.spec.cache_dtype
        if cache_dtype is None or self._reader is None or not has_known_quantisation(self.module):
            return None
        query_heads = self.query_heads(task.kv_heads) if call.has_float8_query else None
        return QuantisedCache(
            cache_dtype, scales_of(self.module, query_heads, task.history.kv_heads)
        )

    def _spec(self, task: LayerTask, first_position: int) -> AttentionSpec:
        """The layer's formula, for the task's heads and the KV heads of its history."""
        whole = self.formula.spec
        heads = self.query_heads(task.kv_heads)
        kv_heads = torch.arange(heads.start, heads.stop) // self.group
        return dataclasses.replace(
            whole,
            query_offset=first_position,
            kv_heads=kv_heads - task.history.kv_heads.start,
            sinks=None if whole.sinks is None else whole.sinks[heads],
            alibi_slopes=None if whole.alibi_slopes is None else whole.alibi_slopes[heads],
        )


def _last_sampled(rows: slice) -> slice:
    return slice(max(rows.start, rows.stop - SAMPLED_ROWS), rows.stop)


def _account(arrivals: list[_Arrival]) -> Account:
    for arrival in arrivals:
        task = arrival.place.task
        if task.rows is not None:
            return task.segment.phase
    return "history"


class _Waiting(NamedTuple):
    job: LayerJob
    rows: slice  # Among the call's flattened tokens.


class ProjectionTap:
    """Adds the output projection's rows to jobs, and holds each back until it has them.

    Without a module, jobs go to the checker at once.
    """

    def __init__(self, module: nn.Module | None, context: Context) -> None:
        self._module = module
        self._checker = context.checker
        self._on_output = context.guard(self._add_projection)
        self._waiting: list[_Waiting] = []
        self._hook: RemovableHandle | None = None

    def submit(self, job: LayerJob, rows: slice) -> None:
        if self._module is None:
            self._checker.submit(job)
            return
        self._waiting.append(_Waiting(job, rows))
        if self._hook is None:  # Only now, so that other calls pay nothing.
            self._hook = self._module.register_forward_hook(self._on_output)

    def end_step(self, has_failed: bool) -> None:
        if self._waiting and not has_failed:
            self._module = None  # The model bypassed what we took for its output projection.
        for waiting in self._take_waiting():
            self._checker.submit(waiting.job)

    def _add_projection(
        self, module: nn.Module, args: object, output: LinearOutput
    ) -> Account | None:
        waiting = self._take_waiting()
        for job, rows in waiting:
            with self._checker.contained():  # The check can do without it.
                job.tensors["projected"] = to_host(projected_rows(output)[rows])
            self._checker.submit(job)
        return waiting[0].job.account if waiting else None

    def _take_waiting(self) -> list[_Waiting]:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        waiting = self._waiting
        self._waiting = []
        return waiting


class RotaryTap:
    """Adds Q and K, before and after their rotation, to the tasks of an attention layer's tap.

    Hooks exist only while that layer's parent runs in a step with a check, so others pay nothing.
    """

    def __init__(
        self, tap: DecoderTap, parent: nn.Module, site: RotarySite, reference: RopeReference
    ) -> None:
        self._tap = tap
        self._parent = parent
        self._site = site
        self._reference = reference
        self._is_hooked = False
        self._in_step = contextlib.ExitStack()
        self._in_call = contextlib.ExitStack()

    def install(self, context: Context) -> None:
        self._guarded_copy = context.guard(self._copy)
        self._on_enter = context.guard(self._enter)
        self._on_leave = context.guard(self._leave)
        self._tap.rope = self._reference

    def begin_step(self, segments: Iterable[Segment]) -> None:
        self._reference.begin_step(segments)
        tasks = self._tap.tasks
        if tasks and any(task.rows for task in tasks.values()):
            self._in_step.enter_context(self._parent.register_forward_pre_hook(self._on_enter))
            self._in_step.enter_context(self._parent.register_forward_hook(self._on_leave))
            self._is_hooked = True

    def end_step(self) -> None:
        if self._is_hooked:
            self._is_hooked = False
            self._in_call.close()  # In case the model raised.
            self._in_step.close()

    def before_rope(self, pair: _QueryAndKey) -> None:
        """Copy the inputs now, since the rotation may be in place."""
        self._guarded_copy("before", pair)

    def after_rope(self, pair: _QueryAndKey) -> None:
        self._guarded_copy("after", pair)

    def _enter(self, module: nn.Module, args: object) -> None:
        self._in_call.enter_context(self._site.watched(self))

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._in_call.close()

    def _copy(self, when: str, pair: _QueryAndKey) -> Account | None:
        if len(pair) != 2 or pair[0] is None or pair[1] is None:
            return None
        tap = self._tap
        query = self._site.by_head(pair[0], tap.module.num_heads)
        key = self._site.by_head(pair[1], tap.module.num_kv_heads)
        account = None
        for place in tap.placed_tasks():
            task = place.task
            if task.rows is not None and task.progress is Progress.PLANNED:
                heads = tap.query_heads(task.kv_heads)
                task.tensors[f"query_{when}_rope"] = to_host(query[place.rows, heads])
                task.tensors[f"key_{when}_rope"] = to_host(key[place.rows, task.kv_heads])
                account = task.segment.phase
        return account
