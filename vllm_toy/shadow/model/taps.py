"""Copies the wished-for tokens wherever the model can be seen: at every attention kernel, at the
logits and, in eager mode, around every part."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.model_map import Slots
from vllm_toy.integration.module_calls import around_calls, platform_methods
from vllm_toy.integration.runners import Runner
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.reference.layout import AttentionTensor, is_norm
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.model.picking import CapturedStep, TokenSelection, locate_in_call
from vllm_toy.shadow.tap import Context

_TOKENS_IN_A_GRAPH = 32  # Its buffers must keep room for the checks of attention.


class SampleSink:
    def __init__(
        self,
        runner: Runner,
        context: Context,
        kernels: Sequence[DecoderTap],
        modules: Mapping[str, nn.Module],
        has_room_for_all: bool,
    ) -> None:
        self.account: Account = "model"
        self.on_logits = context.guard(self._copy_logits)
        self._runner = runner
        self._has_room_for_all = has_room_for_all
        self._wishes: list[TokenSelection] = []
        self._limit: int | None = None
        self._takes: list[CapturedStep] = []
        self._has_drafts = False
        self._in_step = contextlib.ExitStack()
        self._turns: Counter[str] = Counter()  # Each module's calls in the latest take.
        self._hooks: list[Callable[[], None]] = []
        for path, module in modules.items():
            slots = Slots(module)
            before = context.guard(functools.partial(self._copy_inputs, path, slots))
            after = context.guard(functools.partial(self._copy_outputs, path, slots))
            # Norms are many, and one that is called directly is judged with the next part.
            methods = [] if is_norm(module) else platform_methods(module)
            hook = functools.partial(around_calls, module, before, after, self._in_step, methods)
            self._hooks.append(hook)
        for tap in kernels:
            tap.capture.install(_KernelListener(self, tap, context))

    @property
    def is_active(self) -> bool:
        return bool(self._wishes or self._takes)

    def begin_step(self, wishes: list[TokenSelection], limit: int | None, has_drafts: bool) -> None:
        """Modules have hooks only in a step that copies, so that the others pay nothing."""
        self._wishes = wishes
        self._limit = limit
        self._has_drafts = has_drafts
        for hook in self._hooks if wishes else ():
            hook()

    def end_step(self) -> list[CapturedStep]:
        self._in_step.close()
        takes = self._takes
        self._takes = []
        self._wishes = []
        return takes

    def current(self, is_in_graph: bool = False) -> CapturedStep | None:
        """For the call under way. A step on Gaudi has several."""
        if self._takes and self._runner.placement(self._takes[-1].wishes[0].segment) is not None:
            return self._takes[-1]
        wishes = self._wishes
        limit = self._limit
        if limit is None and is_in_graph and not self._has_room_for_all:
            limit = _TOKENS_IN_A_GRAPH
            wishes = [wish for wish in wishes if self._runner.placement(wish.segment)]
        take = locate_in_call(wishes, self._runner, limit)
        if take is not None:
            self._takes.append(take)
            self._turns.clear()
        return take

    def _copy_inputs(
        self, path: str, slots: Slots, module: nn.Module, args: Any, kwargs: Any
    ) -> Account:
        take = self.current()
        if take is not None:
            take.called.append(path)
            self._turns[path] += 1
            self._copy(take, path, slots.inputs(args, kwargs))
        return self.account

    def _copy_outputs(
        self, path: str, slots: Slots, module: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> Account:
        take = self.current()
        if take is not None:
            self._copy(take, path, slots.outputs(kwargs, result))
            self.copy_token_ids(take)
        return self.account

    def _copy(self, take: CapturedStep, path: str, tensors: Mapping[str, Tensor]) -> None:
        for slot, x in tensors.items():
            rows = x.flatten(0, -2)
            if take.runs[-1].stop <= len(rows):
                key = keys.module_key(path, slot, self._turns[path] - 1)
                take.pieces[key] = [to_host(rows[x]) for x in take.runs]

    def copy_token_ids(self, take: CapturedStep) -> None:
        if keys.TOKEN_IDS not in take.pieces:
            take.pieces[keys.TOKEN_IDS] = [self._runner.copy_token_ids(x) for x in take.runs]

    def _copy_logits(self, logits: Tensor) -> Account | None:
        take = self.current() if self.is_active else None
        # With drafts, a request has as many rows of logits as it has tokens.
        if take is None or take.logits is not None or self._has_drafts:
            return None
        take.logits = {}
        place = -1
        for wish in take.wishes:
            place += len(wish.rows)
            row = self._runner.logits_row(wish.segment)
            if row is not None and wish.rows.stop == wish.segment.length:
                take.logits[place] = to_host(logits.flatten(0, -2)[row])
        return self.account


class _KernelListener:
    def __init__(self, taps: SampleSink, tap: DecoderTap, context: Context) -> None:
        self.on_inputs = context.guard(self._copy_inputs)
        self.on_output = context.guard(self._copy_output)
        self._taps = taps
        self._depth = tap.layer.index
        self._heads = slice(0, tap.module.num_heads)
        self._kv_heads = slice(0, tap.module.num_kv_heads)

    def wants_call(self) -> bool:
        return self._taps.is_active

    def wanted_tokens(self) -> list[slice]:
        take = self._taps.current(is_in_graph=True)
        return [] if take is None else take.runs

    def _held(self, call: KernelCall) -> CapturedStep | None:
        take = self._taps.current()
        return take if take is not None and all(map(call.holds, take.runs)) else None

    def _keep(self, take: CapturedStep, inner: AttentionTensor, pieces: list[Tensor]) -> None:
        take.pieces[keys.kernel_key(self._depth, inner)] = pieces

    def _copy_inputs(self, call: KernelCall) -> Account:
        take = self._held(call)
        if take is None:
            return self._taps.account
        if not call.has_float8_query:
            self._keep(
                take, AttentionTensor.QUERY, [call.copy_query(x, self._heads) for x in take.runs]
            )
        new = [call.copy_new_kv(run, self._kv_heads) for run in take.runs]
        if all(new):
            self._keep(take, AttentionTensor.KEY, [kv.key for kv in new if kv])
            self._keep(take, AttentionTensor.VALUE, [kv.value for kv in new if kv])
        return self._taps.account

    def _copy_output(self, call: KernelCall) -> Account:
        take = self._held(call)
        if take is not None:
            self._keep(
                take,
                AttentionTensor.ATTENDED,
                [call.copy_output(x, self._heads) for x in take.runs],
            )
            take.depths.add(self._depth)
            self._taps.copy_token_ids(take)
        return self._taps.account
