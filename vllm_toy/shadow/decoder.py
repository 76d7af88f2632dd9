"""The tap on one decoder layer. It sits inside vLLM's opaque op, so compiled code calls it."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from vllm_toy.compat.attention import formula
from vllm_toy.compat.patching import wrap
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.copies import to_host
from vllm_toy.shadow.history import Task
from vllm_toy.shadow.jobs import CacheView, DecoderJob
from vllm_toy.shadow.layouts import Layout
from vllm_toy.shadow.requests import Segment
from vllm_toy.shadow.tap import Context
from vllm_toy.trace.schema import Layer, Phase


class DecoderTap:
    def __init__(
        self, module: Any, layer: Layer, first_kv_head: int, layout: Layout, model_config: Any
    ) -> None:
        self.module, self.layer, self.layout = module, layer, layout
        dtype = model_config.dtype
        self.group = module.num_heads // module.num_kv_heads
        self.bytes_per_kv_head = (module.head_size + module.head_size_v) * dtype.itemsize
        self.tasks: dict[str, Task] = {}  # By request, for the step under way.
        self.turns: Counter[Phase] = Counter()
        self.rope: dict[str, Any] | None = None
        self.on_call: Callable[[DecoderTap], None] = lambda tap: None
        self._first_kv_head, self._dtype = first_kv_head, dtype
        self._formula = formula(module, model_config)
        self._can_read = layout.can_read(module)
        self._unprojected: list[tuple[DecoderJob, slice]] = []
        self._hook: RemovableHandle | None = None

    def install(self, context: Context, projection: Any) -> None:
        self._context, self._projection = context, projection
        self._before, self._after = context.guard(self._copy_inputs), context.guard(self._finish)
        wrap(self.module.impl, "forward", self._forward)
        self._on_projected = context.guard(self._add_projection)

    def can_join(self, segment: Segment) -> bool:
        """Whether a history could begin with this segment."""
        return segment.start == 0 or self._can_read

    def query_heads(self, task: Task) -> slice:
        return slice(task.kv_heads.start * self.group, task.kv_heads.stop * self.group)

    def located(self, metadata: Any) -> list[tuple[Task, int]]:
        """The tasks whose tokens are in this call, with their offsets."""
        offsets = (
            (task, self.layout.offset(task.segment, self.module, metadata))
            for task in self.tasks.values()
        )
        return [(task, offset) for task, offset in offsets if offset is not None]

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.on_call(self)
        if not self.tasks:
            return original(*args, **kwargs)
        # The arguments begin: layer, query, key, value, cache, metadata.
        arrived: list[tuple[Task, int, Tensor, Tensor]] = []
        self._before(arrived, *args[1:6])  # Before the kernel, which may write to its inputs.
        result = original(*args, **kwargs)
        self._after(arrived, kwargs.get("output", result), *args[4:6])
        return result

    def _copy_inputs(
        self,
        arrived: list[Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: Any,
    ) -> Account:
        module = self.module
        key = key.reshape(-1, module.num_kv_heads, module.head_size)
        value = value.reshape(-1, module.num_kv_heads, module.head_size_v)
        for task, offset in self.located(metadata):
            new = (slice(offset, offset + task.segment.length), task.history.kv_heads)
            if task.rows is not None:
                rows = query.reshape(-1, module.num_heads, module.head_size)[
                    rows_of(task, offset), self.query_heads(task)
                ]
                if rows.element_size() == 1:
                    rows = (rows.float() * module._q_scale).to(self._dtype)
                task.tensors["query"] = to_host(rows)
            arrived.append((task, offset, to_host(key[new]), to_host(value[new])))
        return _account(arrived)

    def _finish(self, arrived: list[Any], output: Tensor, cache: Any, metadata: Any) -> Account:
        for task, offset, key, value in arrived:
            segment, history = task.segment, task.history
            del self.tasks[segment.request.id]
            if history.length < segment.start:
                slots = self.layout.scheduled_slots(segment, self.module)[: segment.start]
                history.append(*self._read(cache, slots, history.kv_heads))
                history.from_cache = True
            history.append(key, value)
            if task.rows is not None and self._context.checker.admits(2 * history.nbytes):
                job, rows = self._job(task, task.rows, cache, metadata), rows_of(task, offset)
                by_head = output.reshape(-1, self.module.num_heads, self.module.head_size_v)
                job.tensors["output"] = to_host(by_head[rows, self.query_heads(task)])
                if self._projection is None:
                    self._context.checker.submit(job)
                else:
                    self._unprojected.append((job, rows))
        if self._unprojected and self._hook is None:  # Only now, so that other calls pay nothing.
            self._hook = self._projection.register_forward_hook(self._on_projected)
        return _account(arrived)

    def _add_projection(self, module: Any, inputs: Any, output: Any) -> Account | None:
        jobs = self._take_unprojected()
        for job, rows in jobs:
            projected = output[0] if isinstance(output, tuple) else output
            job.tensors["projected"] = to_host(projected.flatten(0, -2)[rows])
            self._context.checker.submit(job)
        return jobs[0][0].phase if jobs else None

    def submit_unprojected(self) -> None:
        """For a model that bypassed the module that we took for its output projection."""
        if self._unprojected:
            self._projection = None
            for job, _ in self._take_unprojected():
                self._context.checker.submit(job)

    def _take_unprojected(self) -> list[tuple[DecoderJob, slice]]:
        if self._hook is not None:
            self._hook.remove()
        jobs, self._unprojected, self._hook = self._unprojected, [], None
        return jobs

    def _read(self, cache: Any, slots: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        key, value = self.layout.read(self.module, cache, slots, heads)
        if (quantised := self._formula.cache_dtype) is not None:
            key, value = (
                (
                    x.view(getattr(torch, quantised)).float()
                    * scale.reshape(-1, 1).expand(self.module.num_kv_heads, 1)[heads]
                )
                for x, scale in ((key, self.module._k_scale), (value, self.module._v_scale))
            )
        return to_host(key.to(self._dtype)), to_host(value.to(self._dtype))

    def _cache_views(self, task: Task, cache: Any, metadata: Any) -> list[CacheView]:
        if not self._can_read:
            return []
        # Guessing what else the kernel read is worth its cost only where something is amiss.
        thorough = (
            self._context.budget.unlimited or self.layer.name in self._context.checker.suspects
        )
        tables = self.layout.kernel_slots(task.segment, self.module, cache, metadata)
        return [
            CacheView(
                *self._read(cache, slots, task.history.kv_heads), (evidence,) if evidence else ()
            )
            for slots, evidence in itertools.islice(tables, None if thorough else 1)
        ]

    def _job(self, task: Task, rows: range, cache: Any, metadata: Any) -> DecoderJob:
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
            segment.request.tokens.append(self.layout.last_token(segment))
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
            cache_views=self._cache_views(task, cache, metadata),
            parity=segment.parity_rows() if segment.request.tokens else None,
        )


def rows_of(task: Task, offset: int) -> slice:
    """The rows to check, among a call's flattened tokens."""
    assert task.rows is not None
    return slice(offset + task.rows.start, offset + task.rows.stop)


def _account(arrived: list[Any]) -> Account:
    return next((task.segment.phase for task, *_ in arrived if task.rows is not None), "history")
