"""The sink of the module taps for shadow mode: copies sampled tokens for the reference.

One call's copies are a `CapturedStep`. They wait as `PendingTokens`, and those of several steps go
to the reference as one `TokenBatch`.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.capture import KernelCall
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.requests import RejectedDrafts
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.taps import ModuleTap
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.model.selection import CapturedStep, TokenSelection, locate_in_call
from vllm_toy.trace.parts import Token
from vllm_toy.trace.schema import RowKey

_TOKENS_IN_A_GRAPH = 32  # Its buffers must keep room for the checks of attention.


class SampleSink:
    """Copies the selected tokens' rows to the host, wherever the model can be seen.

    That is at every attention kernel, at the logits and, in eager mode, around every part.
    """

    def __init__(
        self,
        runner: Runner,
        context: Context,
        kernels: Sequence[DecoderTap],
        modules: Sequence[ModuleTap],
        has_room_for_all: bool,
    ) -> None:
        self.account: Account = "model"  # The one that pays for the copies.
        self.on_logits = context.guard(self._copy_logits)
        self._runner = runner
        self._has_room_for_all = has_room_for_all
        self._depths = {tap.layer.index for tap in kernels}
        self._selections: list[TokenSelection] = []
        self._limit: int | None = None
        self._captured: list[CapturedStep] = []
        self._has_drafts = False
        self._in_step = contextlib.ExitStack()
        self._turns: Counter[str] = Counter()  # Each module's calls in the latest model call.
        # Norms are many, and one that is called directly is judged with the next part.
        self._hooks = [
            tap.connect(self, context.guard, [] if tap.is_norm else tap.platform_methods())
            for tap in modules
        ]
        for kernel in kernels:
            kernel.capture.install(_KernelListener(self, kernel, context))

    @property
    def is_active(self) -> bool:
        return bool(self._selections)

    def begin_step(
        self, selections: list[TokenSelection], limit: int | None, has_drafts: bool
    ) -> None:
        """Hook the modules for this step only, so that steps without selections pay nothing."""
        self._selections = selections
        self._limit = limit
        self._has_drafts = has_drafts
        for add_hooks in self._hooks if selections else ():
            add_hooks(self._in_step)

    def end_step(self) -> list[CapturedStep]:
        """Remove the hooks, and return what each call of the model has left."""
        self._in_step.close()
        captured = self._captured
        self._captured = []
        self._selections = []
        return captured

    def is_complete(self, captured: CapturedStep) -> bool:
        """Whether the tokens can be judged, which takes their ids and every layer's attention."""
        return keys.TOKEN_IDS in captured.pieces and captured.depths >= self._depths

    def current(self, is_in_graph: bool = False) -> CapturedStep | None:
        """Where the copies of the call under way go. None if it holds no selected token."""
        placement = self._runner.placement
        if self._captured and placement(self._captured[-1].selections[0].segment) is not None:
            return self._captured[-1]
        selections = self._selections
        limit = self._limit
        if limit is None and is_in_graph and not self._has_room_for_all:
            limit = _TOKENS_IN_A_GRAPH
            selections = [each for each in selections if placement(each.segment)]
        captured = locate_in_call(selections, self._runner, limit)
        if captured is not None:
            self._captured.append(captured)
            self._turns.clear()
        return captured

    def on_input(self, tap: ModuleTap, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Account:
        captured = self.current()
        if captured is not None:
            captured.called.append(tap.path)
            self._turns[tap.path] += 1
            self._copy(captured, tap.path, tap.inputs(args, kwargs))
        return self.account

    def on_output(self, tap: ModuleTap, kwargs: dict[str, Any], result: Any) -> Account:
        captured = self.current()
        if captured is not None:
            self._copy(captured, tap.path, tap.outputs(kwargs, result))
            self.copy_token_ids(captured)
        return self.account

    def _copy(self, captured: CapturedStep, path: str, tensors: Mapping[str, Tensor]) -> None:
        for slot, x in tensors.items():
            rows = x if x.ndim == 2 else x.flatten(0, -2)
            if captured.runs[-1].stop <= rows.shape[0]:
                key = keys.module_key(path, slot, self._turns[path] - 1)
                captured.pieces[key] = [to_host(rows[run]) for run in captured.runs]

    def copy_token_ids(self, captured: CapturedStep) -> None:
        if keys.TOKEN_IDS not in captured.pieces:
            token_ids = [self._runner.copy_token_ids(run) for run in captured.runs]
            captured.pieces[keys.TOKEN_IDS] = token_ids

    def _copy_logits(self, logits: Tensor) -> Account | None:
        captured = self.current() if self.is_active else None
        # With drafts, a request has as many rows of logits as it has tokens.
        if captured is None or captured.logits is not None or self._has_drafts:
            return None
        captured.logits = {}
        logits = logits.flatten(0, -2)
        rows_of_logits = self._runner.logits_rows(len(logits))
        place = -1
        for segment, rows in captured.selections:
            place += len(rows)
            if segment.request.id in rows_of_logits and rows.stop == segment.length:
                captured.logits[place] = to_host(logits[rows_of_logits[segment.request.id][-1]])
        return self.account


class _KernelListener:
    """Copies one attention kernel's Q, K, V and output for the sink, also from inside graphs."""

    def __init__(self, sink: SampleSink, tap: DecoderTap, context: Context) -> None:
        self.on_inputs = context.guard(self._copy_inputs)
        self.on_output = context.guard(self._copy_output)
        self._sink = sink
        self._depth = tap.layer.index
        self._heads = slice(0, tap.module.num_heads)
        self._kv_heads = slice(0, tap.module.num_kv_heads)

    def wants_call(self) -> bool:
        return self._sink.is_active

    def wanted_tokens(self) -> list[slice]:
        captured = self._sink.current(is_in_graph=True)
        return [] if captured is None else captured.runs

    def _held(self, call: KernelCall) -> CapturedStep | None:
        captured = self._sink.current()
        return captured if captured is not None and all(map(call.holds, captured.runs)) else None

    def _keep(self, captured: CapturedStep, slot: AttentionTensor, pieces: list[Tensor]) -> None:
        captured.pieces[keys.kernel_key(self._depth, slot)] = pieces

    def _copy_inputs(self, call: KernelCall) -> Account:
        captured = self._held(call)
        if captured is None:
            return self._sink.account
        if not call.has_float8_query:
            queries = [call.copy_query(run, self._heads) for run in captured.runs]
            self._keep(captured, AttentionTensor.QUERY, queries)
        new = [call.copy_new_kv(run, self._kv_heads) for run in captured.runs]
        if all(new):
            self._keep(captured, AttentionTensor.KEY, [kv.key for kv in new if kv])
            self._keep(captured, AttentionTensor.VALUE, [kv.value for kv in new if kv])
        return self._sink.account

    def _copy_output(self, call: KernelCall) -> Account:
        captured = self._held(call)
        if captured is not None:
            outputs = [call.copy_output(run, self._heads) for run in captured.runs]
            self._keep(captured, AttentionTensor.ATTENDED, outputs)
            captured.depths.add(self._depth)
            self._sink.copy_token_ids(captured)
        return self._sink.account


class CallId(NamedTuple):
    """Identifies a call of the model, alike on every rank."""

    step: int
    number: int


@dataclass(eq=False)
class PendingTokens:
    """One call's tokens, waiting for the reference. Read tensors only after `wait_for_copies`."""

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
        cls,
        captured: CapturedStep,
        call: CallId,
        wait_for_copies: Callable[[], None],
        is_urgent: bool,
    ) -> "PendingTokens":
        tokens: list[Token] = []
        overshoots = []
        parity = {}
        for segment, rows in captured.selections:
            kept = segment.parity_rows() if segment.request.tokens else {}
            for row in rows:
                if row in kept:
                    parity[len(tokens)] = kept[row]
                tokens.append(Token(segment.request.label, segment.start + row, segment.phase))
                overshoots.append(segment.overshoot)
        logits = captured.logits or {}
        nbytes = sum(
            x.nbytes for pieces in [*captured.pieces.values(), logits.values()] for x in pieces
        )
        return cls(
            call=call,
            tokens=tokens,
            overshoots=overshoots,
            parity=parity,
            pieces=captured.pieces,
            logits=logits,
            called=captured.called,
            wait_for_copies=wait_for_copies,
            is_urgent=is_urgent,
            nbytes=nbytes,
        )

    def settled_tokens(self) -> list[Token]:
        """The tokens at their true positions, once the rejected drafts are known."""
        return [
            token._replace(position=token.position - overshoot.tokens()) if overshoot else token
            for token, overshoot in zip(self.tokens, self.overshoots, strict=True)
        ]


class TokenBatch(NamedTuple):
    """The tokens of one pass of the reference. Each tensor has a row for each token."""

    tokens: list[Token]
    parity: dict[int, RowKey]
    tensors: dict[str, Tensor]


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def batch_of(copies: Sequence[PendingTokens]) -> TokenBatch:
    """Join several calls' tokens, keeping the tensors that all of the calls have."""
    names = [name for name in copies[0].pieces if all(name in x.pieces for x in copies)]
    tensors = {name: _joined([x for each in copies for x in each.pieces[name]]) for name in names}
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
