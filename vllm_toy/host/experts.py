"""vLLM's routers and expert layers on `mixture`. It has no kernels for them out of tree."""

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from vllm_toy.host import limits, mixture
from vllm_toy.host.mixture import Choice


class HostTopKRouter(FusedTopKRouter):
    def _compute_routing(self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> Choice:
        return mixture.Routing(self.top_k, self.scoring_func, self.renormalize).choose(logits)


class HostBiasRouter(FusedTopKBiasRouter):
    def _compute_routing(self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> Choice:
        routing = mixture.Routing(
            self.top_k,
            self.scoring_func,
            self.renormalize,
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias,
        )
        return routing.choose(logits)


class HostGroupedRouter(GroupedTopKRouter):
    def _compute_routing(self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> Choice:
        routing = mixture.Routing(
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
    @property
    def is_monolithic(self) -> bool:
        """The router chooses, and the experts are handed its choice."""
        return False

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        activation = layer.activation.value
        limits.refuse(
            {
                f"experts with the activation {activation}": activation not in mixture.ACTIVATIONS,
                "experts with a clamped activation": layer.swiglu_limit is not None,
                "experts with biases": self.moe.has_bias,
                "experts weighted at their input": layer.apply_router_weight_on_input,
                f"routing by {layer.scoring_func}": layer.scoring_func not in mixture.SCORES,
            }
        )
        super().create_weights(layer, *args, **kwargs)

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """`x` is `[tokens, hidden]`. vLLM adds the shared experts, and sums over ranks."""
        experts = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        choice = Choice(topk_weights, experts)
        return mixture.mix(x, choice, layer.w13_weight, layer.w2_weight, layer.activation.value)


@functools.cache  # vLLM accepts each replacement once.
def register() -> None:
    FusedTopKRouter.register_oot(HostTopKRouter)
    FusedTopKBiasRouter.register_oot(HostBiasRouter)
    GroupedTopKRouter.register_oot(HostGroupedRouter)
    UnquantizedFusedMoEMethod.register_oot(HostExperts)
