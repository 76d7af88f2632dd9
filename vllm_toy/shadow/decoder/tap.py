"""The tap on one decoder layer. It sits inside vLLM's opaque op, so compiled code calls it."""

import itertools
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from vllm_toy.integration.attention import Formula
from vllm_toy.integration.caches.base import KV, dequantise
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.requests import Segment
from vllm_toy.integration.runners import Runner
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.decoder.delivery import Mapped, Written
from vllm_toy.shadow.decoder.history import Progress, Task
from vllm_toy.shadow.jobs import CacheView, DecoderJob, DroppedJob, ListedView
from vllm_toy.shadow.tap import Context
from vllm_toy.trace.schema import Layer, Phase, Skip


class Located(NamedTuple):
    task: Task
    offset: int  # Of its segment, among the call's flattened tokens.

    @property
    def tokens(self) -> slice:
        return slice(self.offset, self.offset + self.task.segment.length)

    @property
    def rows(self) -> slice:
        """The tokens to check."""
        rows = self.task.rows
        assert rows is not None
        return slice(self.offset + rows.start, self.offset + rows.stop)


class _Arrival(NamedTuple):
    place: Located
    new: KV | None  # None if a fused kernel has written them to the cache, and passes none.


class _Unprojected(NamedTuple):
    job: DecoderJob
    rows: slice


class DecoderTap:
    def __init__(
        self, module: Any, layer: Layer, first_kv_head: int, runner: Runner, formula: Formula
    ) -> None:
        self.module = module
        self.layer = layer
        self.group = module.num_heads // module.num_kv_heads
        self.bytes_per_kv_head = (module.head_size + module.head_size_v) * formula.dtype.itemsize
        self.tasks: dict[str, Task] = {}  # By request, for the step under way.
        self.turns: Counter[Phase] = Counter()
        self.rope: dict[str, Any] | None = None
        self.on_call: Callable[[DecoderTap], None] = lambda tap: None
        self._first_kv_head = first_kv_head
        self._runner = runner
        self._formula = formula
        layout = runner.cache_layout(module)
        self._cache = None if layout is None else layout(module, formula.dtype, formula.cache_dtype)
        self._unprojected: list[_Unprojected] = []
        self._hook: RemovableHandle | None = None

    def install(self, context: Context, projection: Any) -> None:
        self._context = context
        self._projection = projection
        self._before = context.guard(self._copy_inputs)
        self._after = context.guard(self._finish)
        self._on_projected = context.guard(self._add_projection)
        wrap(self.module.impl, "forward", self._forward)

    def can_join(self, segment: Segment) -> bool:
        """Whether a history could begin with this segment."""
        return segment.start == 0 or self._cache is not None

    def query_heads(self, task: Task) -> slice:
        return slice(task.kv_heads.start * self.group, task.kv_heads.stop * self.group)

    def located(self) -> list[Located]:
        """The tasks whose tokens are in the call under way."""
        placements = ((task, self._runner.placement(task.segment)) for task in self.tasks.values())
        return [Located(task, place.offset) for task, place in placements if place is not None]

    def report_dropped(self, segment: Segment, num_arrived: int = 0) -> None:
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
        tasks, self.tasks = self.tasks, {}
        for task in tasks.values():
            if task.progress is Progress.ARRIVED:
                self._skip(task, Skip.ERROR)
            elif task.progress is Progress.PLANNED:
                self._skip(task, Skip.NO_TOKENS if task.segment in left_out else Skip.NOT_CALLED)
        if self._unprojected:  # The model bypassed what we took for its output projection.
            self._projection = None
            for job, _ in self._take_unprojected():
                self._context.checker.submit(job)

    def _skip(self, task: Task, reason: Skip) -> None:
        task.progress = Progress.SETTLED
        if task.rows is not None:
            self._context.checker.skip(reason)

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.on_call(self)
        if not self.tasks:
            return original(*args, **kwargs)
        # The arguments begin: layer, query, key, value, cache, metadata.
        arrivals: list[_Arrival] = []
        self._before(arrivals, *args[1:4])  # Before the kernel, which may write to its inputs.
        result = original(*args, **kwargs)
        self._after(arrivals, kwargs.get("output", result), *args[4:6])
        return result

    def _copy_inputs(
        self, arrivals: list[_Arrival], query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Account:
        module = self.module
        query = query.reshape(-1, module.num_heads, module.head_size)
        for place in self._admit(len(query), has_keys=key is not None):
            task = place.task
            if task.rows is not None:
                task.tensors["query"] = self._copy_query(query[place.rows], self.query_heads(task))
            new = None
            if key is not None and value is not None:
                ours = (place.tokens, task.history.kv_heads)
                new = KV(
                    to_host(key.reshape(-1, module.num_kv_heads, module.head_size)[ours]),
                    to_host(value.reshape(-1, module.num_kv_heads, module.head_size_v)[ours]),
                )
            arrivals.append(_Arrival(place, new))
        return _account(arrivals)

    def _admit(self, num_tokens: int, has_keys: bool) -> list[Located]:
        """The tasks that this call, of `num_tokens` tokens, lets us carry out."""
        admitted = []
        for place in self.located():
            task = place.task
            if task.progress is not Progress.PLANNED:
                self._skip(task, Skip.CALLED_AGAIN)
            elif place.tokens.stop > num_tokens:
                self.report_dropped(task.segment, max(0, num_tokens - place.offset))
                self._skip(task, Skip.NO_TOKENS)
            elif not has_keys and self._cache is None:
                self._skip(task, Skip.NO_HISTORY)
            else:
                task.progress = Progress.ARRIVED
                admitted.append(place)
        return admitted

    def _copy_query(self, rows: Tensor, heads: slice) -> Tensor:
        """`rows` is `[rows, H, D]`."""
        rows = rows[:, heads]
        if rows.element_size() == 1:
            wide = dequantise(rows, self.module._q_scale, self.module.num_heads, heads)
            rows = wide.to(self._formula.dtype)
        return to_host(rows)

    def _finish(
        self, arrivals: list[_Arrival], output: Tensor, storage: Any, metadata: Any
    ) -> Account:
        for arrival in arrivals:
            place, task = arrival.place, arrival.place.task
            self._extend_history(task, arrival.new, storage)
            if task.rows is not None and self._context.checker.admits(2 * task.history.nbytes):
                job = self._job(task, task.rows)
                by_head = output.reshape(-1, self.module.num_heads, self.module.head_size_v)
                job.tensors["output"] = to_host(by_head[place.rows, self.query_heads(task)])
                job.mapped = self._mapped(place, metadata)
                self._add_cache(job, arrival, storage, metadata)
                if self._projection is None:
                    self._context.checker.submit(job)
                else:
                    self._unprojected.append(_Unprojected(job, place.rows))
            task.progress = Progress.SETTLED
        if self._unprojected and self._hook is None:  # Only now, so that other calls pay nothing.
            self._hook = self._projection.register_forward_hook(self._on_projected)
        return _account(arrivals)

    def _extend_history(self, task: Task, new: KV | None, storage: Any) -> None:
        segment, history = task.segment, task.history
        unseen = slice(history.length, segment.end if new is None else segment.start)
        if unseen.start < unseen.stop:
            assert self._cache is not None
            slots = self._runner.scheduled_slots(segment, self.module)[unseen]
            history.append(*self._cache.read(storage, slots, history.kv_heads))
            history.from_cache = True
        if new is not None:
            history.append(*new)

    def _add_projection(self, module: Any, inputs: Any, output: Any) -> Account | None:
        waiting = self._take_unprojected()
        for job, rows in waiting:
            projected = output[0] if isinstance(output, tuple) else output
            with self._context.checker.contained():  # The check can do without it.
                job.tensors["projected"] = to_host(projected.flatten(0, -2)[rows])
            self._context.checker.submit(job)
        return waiting[0].job.phase if waiting else None

    def _take_unprojected(self) -> list[_Unprojected]:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        waiting, self._unprojected = self._unprojected, []
        return waiting

    def _mapped(self, place: Located, metadata: Any) -> Mapped | None:
        slot_mapping = self._runner.slot_mapping(self.module, metadata)
        if slot_mapping is None:
            return None
        segment = place.task.segment
        scheduled = self._runner.scheduled_slots(segment, self.module)[segment.start :]
        return Mapped(segment.start, scheduled, to_host(slot_mapping[place.tokens]))

    def _add_cache(self, job: DecoderJob, arrival: _Arrival, storage: Any, metadata: Any) -> None:
        """Copy what the cache holds, so that a fault in it can be found and named."""
        cache, runner, task = self._cache, self._runner, arrival.place.task
        if cache is None or task.rows is None:
            return
        segment, heads = task.segment, task.history.kv_heads
        scheduled = runner.scheduled_slots(segment, self.module)
        if arrival.new is not None and cache.stored_dtype(storage) == arrival.new.key.dtype:
            rows = slice(task.rows.start, task.rows.stop)
            received = KV(arrival.new.key[rows], arrival.new.value[rows])
            stored = cache.read(storage, scheduled[segment.start :][rows], heads)
            job.written = Written(segment.start + rows.start, received, stored)

        listing = runner.listing(segment, self.module, metadata)
        if listing is not None:
            held = cache.read(storage, listing.slots, heads)
            job.listed = ListedView(held, listing.slots, scheduled, listing.evidence)

        # Guessing what else the kernel read is worth its cost only where something is amiss.
        context = self._context
        is_thorough = context.budget.unlimited or self.layer.name in context.checker.suspects
        readings = runner.readings(segment, self.module, storage, metadata)
        for reading in itertools.islice(readings, None if is_thorough else 1):
            held = cache.read(storage, reading.slots, heads)
            job.cache_views.append(CacheView(held, reading.evidence))

    def _job(self, task: Task, rows: range) -> DecoderJob:
        segment, history, heads = task.segment, task.history, self.query_heads(task)
        position = segment.start + rows.start
        tensors = task.tensors | {name: x[heads] for name, x in self._formula.per_head.items()}
        tensors["kv_heads"] = (
            torch.arange(heads.start, heads.stop) // self.group - history.kv_heads.start
        )
        spec = self._formula.spec | {"is_causal": True, "query_offset": position}
        if self._formula.cache_dtype is not None:
            spec["cache_dtype"] = self._formula.cache_dtype
        rope = None
        if self.rope is not None and "query_after_rope" in tensors:
            rope = self.rope | {"positions": list(range(position, position + len(rows)))}
        if segment.request.tokens and len(segment.request.tokens) == segment.start:
            segment.request.tokens.append(self._runner.last_token(segment))
        return DecoderJob(
            layer=self.layer,
            phase=segment.phase,
            numbering=Numbering(
                self.layer.first_head + heads.start,
                self._first_kv_head + history.kv_heads.start,
                position,
            ),
            tensors=tensors,
            spec=spec,
            rope=rope,
            request=segment.request.label,
            history="cache" if history.from_cache else "own",
            keys=tuple(history.keys),
            values=tuple(history.values),
            history_bytes=history.nbytes,
            parity=segment.parity_rows() if segment.request.tokens else None,
        )


def _account(arrivals: list[_Arrival]) -> Account:
    tasks = (arrival.place.task for arrival in arrivals)
    return next((task.segment.phase for task in tasks if task.rows is not None), "history")
