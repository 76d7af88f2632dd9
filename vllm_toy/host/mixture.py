"""A mixture of experts in torch: choosing the experts, and running them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
}


class Choice(NamedTuple):
    weights: Tensor  # [tokens, top_k], float32
    experts: Tensor  # [tokens, top_k]


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: str
    renormalize: bool
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]. It sways the choice, but not the weights.
    num_groups: int = 1
    top_groups: int = 1

    def choose(self, logits: Tensor) -> Choice:
        """`logits` is `[tokens, experts]`."""
        scores = SCORES[self.scoring](logits.float())
        merits = scores if self.bias is None else scores + self.bias.float()
        if self.top_groups < self.num_groups:
            merits = self._in_best_groups(merits)
        experts = merits.topk(self.top_k).indices
        weights = scores.gather(-1, experts)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return Choice(weights * self.scale, experts)

    def _in_best_groups(self, merits: Tensor) -> Tensor:
        groups = merits.unflatten(-1, (self.num_groups, -1))
        # DeepSeek V2 ranks a group by its best expert. V3, which has the bias, by its best two.
        group_merits = groups.topk(1 if self.bias is None else 2).values.sum(-1)
        best = group_merits.topk(self.top_groups).indices
        is_best = torch.zeros_like(group_merits, dtype=torch.bool).scatter_(-1, best, True)
        return groups.masked_fill(~is_best[..., None], -torch.inf).flatten(-2)


def _silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _gelu_tanh(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


# By vLLM's name. Each takes `[tokens, 2 * width]` to `[tokens, width]`.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": _silu, "gelu_tanh": _gelu_tanh}


def mix(x: Tensor, choice: Choice, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    """Give each row of `x`, `[tokens, hidden]`, the weighted sum of its chosen experts.

    `gate_up` is `[experts, 2 * width, hidden]` and `down` is `[experts, hidden, width]`. An expert
    numbered -1 is another rank's. As in a fused kernel, each product and the activation are
    rounded to `x`'s dtype, and the sum is taken in float32.
    """
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choice.experts[choice.experts >= 0].unique().tolist():
        rows, places = (choice.experts == expert).nonzero(as_tuple=True)
        inner = ACTIVATIONS[activation](F.linear(x[rows], gate_up[expert]).float())
        output = F.linear(inner.to(x.dtype), down[expert])
        total.index_add_(0, rows, output.float() * choice.weights[rows, places, None])
    return total.to(x.dtype)
