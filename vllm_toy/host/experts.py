"""Mixture-of-experts layers in torch, since vLLM has no kernels for them out of tree."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from vllm_toy.host.platform import refuse

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
}


class ExpertChoice(NamedTuple):
    """The experts that each token goes to, and their weights."""

    weights: Tensor  # [tokens, top_k], float32
    experts: Tensor  # [tokens, top_k]


@dataclass(frozen=True)
class RoutingRule:
    """How a router turns its logits into a choice of experts."""

    top_k: int
    scoring: str
    renormalize: bool
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]. It sways the choice, but not the weights.
    num_groups: int = 1
    top_groups: int = 1

    def choose(self, logits: Tensor) -> ExpertChoice:
        """Choose each token's experts from `logits`, `[tokens, experts]`."""
        scores = _SCORES[self.scoring](logits.float())
        merits = scores if self.bias is None else scores + self.bias.float()
        if self.top_groups < self.num_groups:
            merits = self._in_best_groups(merits)
        experts = merits.topk(self.top_k).indices
        weights = scores.gather(-1, experts)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return ExpertChoice(weights * self.scale, experts)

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
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": _silu, "gelu_tanh": _gelu_tanh}


def mix(x: Tensor, choice: ExpertChoice, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    """Give each row of `x`, `[tokens, hidden]`, the weighted sum of its chosen experts.

    `gate_up` is `[experts, 2 * width, hidden]` and `down` is `[experts, hidden, width]`. An expert
    numbered -1 is another rank's. As in a fused kernel, each product and the activation are
    rounded to `x`'s dtype, and the sum is taken in float32.
    """
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in choice.experts[choice.experts >= 0].unique().tolist():
        rows, places = (choice.experts == expert).nonzero(as_tuple=True)
        inner = _ACTIVATIONS[activation](F.linear(x[rows], gate_up[expert]).float())
        output = F.linear(inner.to(x.dtype), down[expert])
        total.index_add_(0, rows, output.float() * choice.weights[rows, places, None])
    return total.to(x.dtype)


class HostTopKRouter(FusedTopKRouter):
    def _compute_routing(
        self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any
    ) -> ExpertChoice:
        return RoutingRule(self.top_k, self.scoring_func, self.renormalize).choose(logits)


class HostBiasRouter(FusedTopKBiasRouter):
    def _compute_routing(
        self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any
    ) -> ExpertChoice:
        routing = RoutingRule(
            self.top_k,
            self.scoring_func,
            self.renormalize,
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias,
        )
        return routing.choose(logits)


class HostGroupedRouter(GroupedTopKRouter):
    def _compute_routing(
        self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any
    ) -> ExpertChoice:
        routing = RoutingRule(
            self.top_k,
            self.scoring_func,
            self.renormalize,
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias,
            num_groups=self.num_expert_group,
            top_groups=self.topk_group,
        )
        return routing.choose(logits)


class HostExperts(UnquantizedFusedMoEMethod):
    """vLLM's unquantised experts, run by `mix`."""

    @property
    def is_monolithic(self) -> bool:
        """False, so that the router chooses and the experts are handed its choice."""
        return False

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        activation = layer.activation.value
        refuse(
            {
                f"experts with the activation {activation}": activation not in _ACTIVATIONS,
                "experts with a clamped activation": layer.swiglu_limit is not None,
                "experts with biases": self.moe.has_bias,
                "experts weighted at their input": layer.apply_router_weight_on_input,
                f"routing by {layer.scoring_func}": layer.scoring_func not in _SCORES,
            }
        )
        super().create_weights(layer, *args, **kwargs)

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """Run this rank's experts on `x`, `[tokens, hidden]`. vLLM adds all the others."""
        experts = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        choice = ExpertChoice(topk_weights, experts)
        return mix(x, choice, layer.w13_weight, layer.w2_weight, layer.activation.value)


@functools.cache  # vLLM accepts each replacement once.
def register() -> None:
    """Put our routers and experts in the place of vLLM's."""
    FusedTopKRouter.register_oot(HostTopKRouter)
    FusedTopKBiasRouter.register_oot(HostBiasRouter)
    GroupedTopKRouter.register_oot(HostGroupedRouter)
    UnquantizedFusedMoEMethod.register_oot(HostExperts)
