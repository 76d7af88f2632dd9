"""One request as the device ran it: what the reference is fed, and what it is held against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_toy.reference.layout import Point


class Scores(NamedTuple):
    """The device's likeliest tokens at some positions."""

    positions: Tensor  # [n]
    ids: Tensor  # [n, k]
    logprobs: Tensor  # [n, k]


@dataclass(frozen=True, eq=False)
class Subject:
    number: int
    inputs: Mapping[str, Tensor]  # For the model's `forward`. `input_ids` is `[1, tokens]`.
    prompt_length: int
    scores: Scores

    @property
    def token_ids(self) -> Tensor:
        return self.inputs["input_ids"][0]


class Observed(NamedTuple):
    """What the device held at one point."""

    by_rank: Mapping[int, Tensor]  # Each [rows, width]. The reference goes on from the first.
    is_judged: Tensor  # [rows]. The others are only history, such as a cached prefix.


class Guide(Protocol):
    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        """`expected` is the reference's `[rows, width]`. None if the device has no such tensor."""

    def scored(self, positions: Tensor) -> Tensor:
        """Which of these positions' logits are judged, as a mask."""


class Unguided:
    """The reference runs on its own, and meets the device only at the logits."""

    def observed(self, point: Point, expected: Tensor) -> None:
        return None

    def scored(self, positions: Tensor) -> Tensor:
        return torch.ones_like(positions, dtype=torch.bool)


def centred(
    scores: Scores, logits: Tensor, masked: Sequence[int] = ()
) -> tuple[Tensor, Tensor, Tensor]:
    """Token ids, the reference's values and the device's, each `[n, k + 1]`.

    Centring makes raw and processed logprobs, and logits, alike. The last column is the
    reference's best token that the device left out, which the device put below its last one.
    That is never one of the `masked` tokens.
    """
    others = logits.scatter(1, scores.ids, -torch.inf)
    others[:, [token for token in masked if token < logits.shape[1]]] = -torch.inf
    best_other = others.argmax(dim=1, keepdim=True)
    ids = torch.cat([scores.ids, best_other], dim=1)
    expected = at_ids(logits, ids)
    # From the best first, so that equal logprobs become exact zeros, as equal logits do.
    listed = scores.logprobs - scores.logprobs[:, :1]
    listed = listed - listed.mean(dim=1, keepdim=True)
    other = torch.minimum(expected[:, -1:], listed.amin(dim=1, keepdim=True))
    return ids, expected, torch.cat([listed, other], dim=1)


def at_ids(logits: Tensor, ids: Tensor) -> Tensor:
    picked = logits.gather(1, ids)
    return picked - picked[:, :-1].mean(dim=1, keepdim=True)
