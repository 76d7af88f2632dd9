"""Copies the wished-for tokens wherever the model can be seen: at every attention kernel, at the
logits and, in eager mode, around every part."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.requests import RejectedDrafts
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.taps import Slots, around_calls, platform_methods
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.reference.layout import AttentionTensor, is_norm
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.model.selection import CapturedStep, TokenSelection, locate_in_call
from vllm_toy.trace.parts import Token
from vllm_toy.trace.schema import RowKey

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


class CallId(NamedTuple):
    """The same on every rank."""

    step: int
    number: int


@dataclass(eq=False)
class PendingTokens:
    """Its tensors may be read only after `wait_for_copies`."""

    call: CallId
    tokens: list[Token]
    overshoots: list[RejectedDrafts | None]
    parity: dict[int, RowKey]  # By the token's place.
    pieces: dict[str, list[Tensor]]
    logits: Mapping[int, Tensor]
    called: list[str]
    wait_for_copies: Callable[[], None]
    is_urgent: bool  # It was asked for, and is not a sample that a newer one can replace.
    nbytes: int

    @classmethod
    def of(
        cls, take: CapturedStep, call: CallId, wait_for_copies: Callable[[], None], is_urgent: bool
    ) -> "PendingTokens":
        tokens: list[Token] = []
        overshoots = []
        parity = {}
        for segment, rows in take.wishes:
            kept = segment.parity_rows() if segment.request.tokens else {}
            for row in rows:
                if row in kept:
                    parity[len(tokens)] = kept[row]
                tokens.append(Token(segment.request.label, segment.start + row, segment.phase))
                overshoots.append(segment.overshoot)
        logits = take.logits or {}
        nbytes = sum(
            x.nbytes for pieces in [*take.pieces.values(), logits.values()] for x in pieces
        )
        return cls(
            call=call,
            tokens=tokens,
            overshoots=overshoots,
            parity=parity,
            pieces=take.pieces,
            logits=logits,
            called=take.called,
            wait_for_copies=wait_for_copies,
            is_urgent=is_urgent,
            nbytes=nbytes,
        )

    def settled_tokens(self) -> list[Token]:
        """At their true positions, once the drafts that were rejected are known."""
        return [
            token._replace(position=token.position - overshoot.tokens()) if overshoot else token
            for token, overshoot in zip(self.tokens, self.overshoots, strict=True)
        ]


class TokenBatch(NamedTuple):
    tokens: list[Token]
    parity: dict[int, RowKey]
    tensors: dict[str, Tensor]


def batch_of(copies: Sequence[PendingTokens]) -> TokenBatch:
    """Of the tensors that all of them have."""
    names = [name for name in copies[0].pieces if all(name in x.pieces for x in copies)]
    tensors = {name: torch.cat([x for each in copies for x in each.pieces[name]]) for name in names}
    tokens: list[Token] = []
    parity: dict[int, RowKey] = {}
    logits: dict[int, Tensor] = {}
    for each in copies:
        parity |= {len(tokens) + place: key for place, key in each.parity.items()}
        logits |= {len(tokens) + place: row for place, row in each.logits.items()}
        tokens += each.settled_tokens()
    tensors[keys.TOKEN_IDS] = tensors[keys.TOKEN_IDS].long()
    tensors[keys.POSITIONS] = torch.tensor([token.position for token in tokens])
    tensors[keys.IS_DECODE] = torch.tensor([token.phase == "decode" for token in tokens])
    if logits:
        missing = torch.zeros_like(next(iter(logits.values())))
        tensors[keys.LOGITS] = torch.stack([logits.get(x, missing) for x in range(len(tokens))])
        tensors[keys.HAS_LOGITS] = torch.tensor([place in logits for place in range(len(tokens))])
    return TokenBatch(tokens, parity, tensors)
