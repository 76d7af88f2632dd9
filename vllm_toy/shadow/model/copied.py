"""Tokens that wait for the reference, and how several steps' tokens become one sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.drafts import RejectedDrafts
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.shadow.model.picking import CapturedStep
from vllm_toy.trace.parts import Token
from vllm_toy.trace.schema import RowKey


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
