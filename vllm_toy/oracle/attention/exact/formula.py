"""The formula of attention, in float64, on one block of heads and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.problem import Cells


class ChunkPlace(NamedTuple):
    """Where a block lies within the cells that were asked for. It indexes an `[h, r, ...]`."""

    heads: slice
    rows: slice


class Softmax(NamedTuple):
    weights: Tensor  # [h, r, c]
    output: Tensor  # [h, r, Dv]
    log_sum: Tensor  # [h, r]
    top_logit: Tensor  # [h, r]
    top_key: Tensor  # [h, r, 1]


@dataclass(frozen=True)
class Chunk:
    """Float64 inputs for `h` heads, `r` rows and `c` keys, with non-finite vectors zeroed."""

    cells: Cells
    place: ChunkPlace
    keys: Tensor  # [c] indices
    query: Tensor  # [h, r, D]
    key: Tensor  # [h, c, D]
    value: Tensor  # [h, c, Dv]
    key_squares: Tensor  # [h, c] squared norms
    value_squares: Tensor  # [h, c]
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [h, 1]
    hidden: Tensor | None  # [h or 1, r, c]
    bias: Tensor | None  # [h or 1, r, c]
    position_bias: Tensor | None  # [h, r]: ALiBi's size in kernels that add slope * position
    num_visible: Tensor  # [h, r]
    sees_non_finite: Tensor  # [h, r]: sees NaN or infinity
    score_mod: Callable[[Tensor], Tensor] | None = None  # Of [h, r, c], with a finite result.
    score_gain: Tensor | None = None  # [h, r]: by how much `score_mod` can magnify an error

    @property
    def checkable(self) -> Tensor:
        return (self.num_visible > 0) & ~self.sees_non_finite

    def products(self) -> Tensor:
        """Scaled and capped products, `[h, r, c]`."""
        return self._cap(self._scaled_products())

    def scores(self) -> Tensor:
        """The logits, `[h, r, c]`, before any bias or mask."""
        return self._modify(self.products())

    def hide(self, logits: Tensor) -> Tensor:
        """Set the logits of hidden keys to minus infinity, in place."""
        if self.hidden is not None:
            logits.masked_fill_(self.hidden, -torch.inf)
        return logits

    def logits(self, scaled_products: Tensor | None = None) -> Tensor:
        """Cap, modify, bias and mask `scaled_products`, `[h, r, c]`, which it overwrites."""
        if scaled_products is None:
            scaled_products = self._scaled_products()
        scores = self._modify(self._cap(scaled_products))
        if self.bias is not None:
            scores.add_(self.bias)
        return self.hide(scores)

    def softmax(self, logits: Tensor | None = None) -> Softmax:
        """Finish attention from `logits`, which it overwrites. An empty row gives zeros."""
        if logits is None:
            logits = self.logits()
        top_logit, top_key = logits.max(dim=-1, keepdim=True)
        top_logit.nan_to_num_(neginf=0)
        weights = logits.sub_(top_logit).exp_()
        # The top key contributes 1, so the clamp changes empty rows alone.
        log_sum = weights.sum(dim=-1).clamp_(min=1).log_()
        top_logit = top_logit[..., 0]
        if self.sinks is not None:
            log_sum = torch.logaddexp(log_sum, self.sinks - top_logit)
        weights.mul_((-log_sum).exp()[..., None])
        return Softmax(
            weights=weights,
            output=weights @ self.value,
            log_sum=log_sum + top_logit,
            top_logit=top_logit,
            top_key=top_key,
        )

    def _scaled_products(self) -> Tensor:
        return (self.query * self.scale) @ self.key.mT

    def _cap(self, products: Tensor) -> Tensor:
        if self.softcap:
            products.div_(self.softcap).tanh_().mul_(self.softcap)
        return products

    def _modify(self, products: Tensor) -> Tensor:
        return products if self.score_mod is None else self.score_mod(products)
