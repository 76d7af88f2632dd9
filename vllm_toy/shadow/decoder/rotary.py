"""The tap on one decoder layer's RoPE, in eager mode."""

import contextlib
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.requests import Segment
from vllm_toy.integration.rotary import RotarySite
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.decoder.history import Progress
from vllm_toy.shadow.decoder.rope_reference import RopeReference
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context

_QueryAndKey = Sequence[Tensor | None]


class RotaryTap:
    """Adds Q and K, before and after their rotation, to the tasks of an attention layer's tap.

    It watches only while that layer's parent runs in a step with a check, so others pay nothing.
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
        """The rotation may be in place, so its inputs are copied beforehand."""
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
        for place in tap.located():
            task = place.task
            if task.rows is not None and task.progress is Progress.PLANNED:
                heads = tap.query_heads(task)
                task.tensors[f"query_{when}_rope"] = to_host(query[place.rows, heads])
                task.tensors[f"key_{when}_rope"] = to_host(key[place.rows, task.kv_heads])
                account = task.segment.phase
        return account
