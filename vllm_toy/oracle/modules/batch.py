"""Tokens as the device ran them: what the reference is fed, and what the device answered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_toy.reference.source import Formats

# The device lists the tokens that its own errors favour, so noise alone shrinks the logits' gain,
# by up to this multiple of its square.
_SHRINKAGE = 2.0


class RowView:
    """Which values of the reference's rows are compared with the device's. By default, all."""

    measured = slice(None)  # The columns in which the device gave a value, and not only a bound.

    def values(self, rows: Tensor) -> Tensor:
        """Map the reference's `[rows, width]` to what the device holds."""
        return rows

    def gains(self, difference: Tensor, expected: Tensor, size: Tensor) -> Tensor:
        """Return `[rows]`: the share of `difference` along `expected`, whose norms are `size`."""
        return torch.linalg.vecdot(difference, expected) / size.square()

    def gain_floor(self, relative_noise: Tensor) -> Tensor:
        """Return the gain that noise alone can give every row."""
        return torch.zeros_like(relative_noise)


WHOLE_ROWS = RowView()


@dataclass(frozen=True, eq=False)
class Columns(RowView):
    ids: Tensor  # [rows, k]

    def values(self, rows: Tensor) -> Tensor:
        return rows.gather(1, self.ids)


class TopTokens(Columns):
    """The logits of the tokens that the device listed, less their mean.

    Centring makes raw and processed logprobs, and logits, alike. The last column is the
    reference's best token that the device left out, which the device put below its last one.
    """

    measured = slice(-1)

    def values(self, rows: Tensor) -> Tensor:
        picked = super().values(rows)
        return picked - picked[:, self.measured].mean(dim=1, keepdim=True)

    def gains(self, difference: Tensor, expected: Tensor, size: Tensor) -> Tensor:
        # The device's last tokens are listed because their errors are positive.
        order = expected[:, self.measured].argsort(dim=1, descending=True)
        upper_half = order[:, : max(2, order.shape[1] // 2)]
        expected = expected.gather(1, upper_half)
        expected = expected - expected.mean(dim=1, keepdim=True)
        return super().gains(difference.gather(1, upper_half), expected, expected.norm(dim=1))

    def gain_floor(self, relative_noise: Tensor) -> Tensor:
        return _SHRINKAGE * relative_noise.square()


class Outputs(Protocol):
    """What the device gave as the model's result."""

    @property
    def positions(self) -> Tensor:
        """`[n]`: the tokens that have an output."""

    def beside(self, result: Tensor, formats: Formats) -> tuple[RowView, Tensor] | None:
        """Return how to view the reference's `[n, width]`, and the device's values in that view."""


class Logprobs(NamedTuple):
    """The device's likeliest tokens, best first."""

    positions: Tensor  # [n]
    ids: Tensor  # [n, k]
    logprobs: Tensor  # [n, k]

    def beside(self, result: Tensor, formats: Formats) -> tuple[RowView, Tensor]:
        others = result.scatter(1, self.ids, -torch.inf)
        masked = [token for token in formats.masked_token_ids if token < result.shape[1]]
        others[:, masked] = -torch.inf
        view = TopTokens(torch.cat([self.ids, others.argmax(dim=1, keepdim=True)], dim=1))
        # From the best first, so that equal logprobs become exact zeros, as equal logits do.
        listed = self.logprobs - self.logprobs[:, :1]
        listed = listed - listed.mean(dim=1, keepdim=True)
        other = torch.minimum(view.values(result)[:, -1:], listed.amin(dim=1, keepdim=True))
        return view, torch.cat([listed, other], dim=1)


class SampledLogits(NamedTuple):
    """The device's logits, of which only some columns are compared."""

    logits: Tensor | None  # [n, vocabulary], if the device computed any.
    ids: Tensor  # [n, k]

    @property
    def positions(self) -> Tensor:
        return torch.arange(len(self.ids))

    def beside(self, result: Tensor, formats: Formats) -> tuple[RowView, Tensor] | None:
        view = Columns(self.ids)
        return None if self.logits is None else (view, view.values(self.logits).float())


@dataclass(frozen=True, eq=False)
class Batch:
    """One request from its first token on, or single tokens of any requests."""

    number: int  # The request's. It also seeds the noise.
    inputs: Mapping[str, Tensor]  # For the model's `forward`. `input_ids` is `[1, tokens]`.
    is_decode: Tensor  # [tokens]
    outputs: Outputs
    has_history: bool = True  # Without it, the reference cannot compute a part that has state.

    @classmethod
    def of_request(
        cls, number: int, inputs: Mapping[str, Tensor], prompt_length: int, outputs: Outputs
    ) -> "Batch":
        is_decode = torch.arange(inputs["input_ids"].shape[-1]) >= prompt_length
        return cls(number, inputs, is_decode, outputs)

    @property
    def token_ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    @property
    def prompt_length(self) -> int:
        return int((~self.is_decode).sum())
