"""The host's routing and experts, against transformers' modules."""

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import DECODERS, randomise
from vllm_toy.host.experts import ExpertChoice, RoutingRule, mix


def moe_block(family, **overrides):
    model_type, settings = DECODERS[family]
    config = tf.AutoConfig.for_model(model_type, **settings | overrides)
    return randomise(tf.AutoModel.from_config(config)).layers[-1].mlp.requires_grad_(False)


def routed(block, routing, x, activation="silu"):
    choice = routing.choose(x @ block.gate.weight.T)
    return mix(x, choice, block.experts.gate_up_proj, block.experts.down_proj, activation)


@pytest.mark.parametrize(
    ("renormalize", "their_activation", "activation"),
    [(True, "silu", "silu"), (False, "gelu_pytorch_tanh", "gelu_tanh")],
)
def test_softmax_routing_equals_qwen3_moe(renormalize, their_activation, activation):
    block = moe_block("qwen3_moe", norm_topk_prob=renormalize, hidden_act=their_activation)
    x = torch.randn(50, 128)
    got = routed(block, RoutingRule(2, "softmax", renormalize), x, activation)
    torch.testing.assert_close(got, block(x[None])[0])


@pytest.mark.parametrize(("num_groups", "top_groups"), [(4, 2), (1, 1)])
def test_biased_grouped_routing_equals_deepseek_v3(num_groups, top_groups):
    block = moe_block("deepseek_v3", n_group=num_groups, topk_group=top_groups)
    bias = block.gate.e_score_correction_bias
    routing = RoutingRule(3, "sigmoid", True, 2.5, bias, num_groups, top_groups)
    x = torch.randn(50, 128)
    got = routed(block, routing, x) + block.shared_experts(x)
    torch.testing.assert_close(got, block(x[None])[0])


def test_without_a_bias_a_group_is_as_good_as_its_best_expert():
    logits = torch.tensor([[3.0, -9.0, 2.9, 2.9]])
    choice = RoutingRule(2, "softmax", False, num_groups=2, top_groups=1).choose(logits)
    assert choice.experts.tolist() == [[0, 1]]


def test_routing_is_in_float32_and_the_output_in_the_inputs_dtype():
    logits = torch.randn(20, 4).bfloat16()
    routing = RoutingRule(2, "softmax", True)
    choice = routing.choose(logits)
    assert torch.equal(choice.weights, routing.choose(logits.float()).weights)
    x = torch.randn(20, 8).bfloat16()
    gate_up = torch.randn(4, 12, 8).bfloat16()
    down = torch.randn(4, 8, 6).bfloat16()
    got = mix(x, choice, gate_up, down, "silu")
    exact = mix(x.float(), choice, gate_up.float(), down.float(), "silu")
    assert got.dtype == torch.bfloat16
    assert (got - exact).norm() < 2**-7 * exact.norm()


@given(tokens=st.integers(0, 9), top_k=st.integers(1, 4), cut=st.integers(0, 4))
def test_ranks_that_share_out_the_experts_add_up_to_the_whole(tokens, top_k, cut):
    torch.manual_seed(0)
    x = torch.randn(tokens, 8)
    gate_up = torch.randn(4, 12, 8) / 3
    down = torch.randn(4, 8, 6) / 3
    whole = RoutingRule(top_k, "softmax", True).choose(torch.randn(tokens, 4))
    is_low = whole.experts < cut
    low = ExpertChoice(whole.weights, whole.experts.where(is_low, -1))
    high = ExpertChoice(whole.weights, (whole.experts - cut).where(~is_low, -1))
    total = mix(x, low, gate_up[:cut], down[:cut], "silu")
    total += mix(x, high, gate_up[cut:], down[cut:], "silu")
    torch.testing.assert_close(total, mix(x, whole, gate_up, down, "silu"))
