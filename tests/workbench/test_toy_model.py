import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from tests.support.checkpoints import TEXT, VISION, randomise
from tests.workbench.models import any_length, batch, gemma3, llama
from vllm_toy import ToyModel, check_attention
from vllm_toy.errors import InputError, UnsupportedError


@pytest.fixture(
    scope="module",
    params=[(gemma3, "sdpa"), (gemma3, "eager"), (llama, "sdpa"), (llama, "eager")],
    ids=lambda p: f"{p[0].__name__}-{p[1]}",
)
def exported(request):
    model = request.param[0](request.param[1]).train()
    return model, ToyModel(model, batch(12), dynamic_shapes=any_length())


@pytest.mark.parametrize("length", [5, 12, 31])
def test_the_graph_runs_at_any_allowed_length_and_leaves_the_model_alone(exported, length):
    model, ir = exported
    inputs = batch(length)
    prediction = ir.predict(*inputs)
    assert model.training
    assert model.config.use_cache
    with torch.no_grad():
        torch.testing.assert_close(
            prediction.output.logits[0], model(*inputs).logits[0], atol=1e-4, rtol=0
        )
    evaluation = ir.evaluation()
    assert [
        (node.module, node.finding.verdict, node.origin, node.warnings) for node in evaluation.nodes
    ] == [(f"model.layers.{index}.self_attn", "rounding", None, ()) for index in range(2)]
    assert "rounding: 2 attention nodes" in str(evaluation)


def test_a_length_outside_the_dynamic_shapes_is_refused(exported):
    with pytest.raises(InputError, match="dynamic_shapes"):
        exported[1].predict(*batch(600))


def test_nodes_know_their_place_and_values(exported):
    model, ir = exported
    prediction = ir.predict(*batch(9))
    (io,) = (
        io
        for io in prediction.values()
        if (io.node.op, io.node.module) == ("linear", "model.layers.1.self_attn.q_proj")
    )
    x, weight = io.inputs.values()
    assert torch.equal(weight, model.model.layers[1].self_attn.q_proj.weight)
    torch.testing.assert_close(io.output, x @ weight.T)
    assert [parent.op == "parameter" for parent in io.node.parents] == [False, True]
    assert all(io.node in child.parents for child in io.node.children)
    assert all(node.parents and node.children for node in ir.evaluation().nodes)


def test_hooks_give_the_same_findings(exported):
    model, ir = exported
    ir.predict(*(inputs := batch(14)))
    hooked = ToyModel(model, inputs, mode="hooks").evaluation()
    for ours, theirs in zip(hooked.nodes, ir.evaluation().nodes, strict=True):
        assert (ours.module, ours.finding.verdict, ours.finding.rows) == (
            theirs.module,
            theirs.finding.verdict,
            theirs.finding.rows,
        )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_steps_follow_the_formula(exported):
    ir = exported[1]
    ir.predict(*batch(10, padding=0))
    node = ir.evaluation().nodes[0]
    query, key, value = (node.tensors[name].double().numpy() for name in ("query", "key", "value"))
    key, value = (np.repeat(x, 4 // x.shape[1], axis=1) for x in (key, value))
    steps, is_gemma = node.steps, query.shape[-1] == 256
    distance = np.arange(10)[:, None] - np.arange(10)
    visible = (distance >= 0) & (distance < (6 if is_gemma else 10))
    logits = query @ key.swapaxes(-1, -2) * (200 if is_gemma else 32) ** -0.5
    masked = np.where(visible, logits, -np.inf)
    weights = [np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (logits, masked)]
    expected = [
        query @ key.swapaxes(-1, -2),
        logits,
        weights[0],
        masked,
        weights[1],
        weights[1] @ value,
    ]
    for step, array in zip(steps.values(), expected, strict=True):
        np.testing.assert_allclose(step, array, atol=1e-9)
    assert steps["masked_weights"].zero_share == pytest.approx(1 - visible.mean())
    assert steps["masked_logits"].range == pytest.approx((masked[..., visible].min(), masked.max()))
    assert steps["output"].norm == pytest.approx(np.linalg.norm(expected[-1]))


def test_a_hand_written_check_that_drops_its_mask_is_told_so(exported):
    def by_hand(query, key, value, mask, scale):
        weights = np.exp(query @ key.swapaxes(-1, -2) * scale)
        return weights / weights.sum(-1, keepdims=True) @ value

    ir = exported[1]
    ir.predict(*batch(12))
    evaluation = ir.evaluation(by_hand, as_numpy=True)
    assert [node.custom_finding.causes[0] for node in evaluation.nodes] == ["mask_dropped"] * 2
    assert "Your function: bug (mask_dropped" in str(evaluation)
    assert {
        node.custom_finding.verdict for node in ir.evaluation(F.scaled_dot_product_attention).nodes
    } == {"rounding"}


def test_a_filter_and_a_cap_limit_what_is_kept():
    model, inputs = llama(), batch(12)
    kept = ToyModel(model, inputs, mode="hooks", keep="*.1.mlp.*_proj").predict(*inputs)
    assert [io.node.op for io in kept.values()] == ["linear"] * 3
    ir = ToyModel(model, inputs, mode="hooks", max_bytes=50_000)
    capped = ir.predict(*inputs)
    assert (
        0
        < sum(io.output.nbytes for io in capped.values() if isinstance(io.output, torch.Tensor))
        <= 50_000
    )
    with pytest.raises(KeyError, match="max_bytes"):
        capped[capped.skipped[0]]
    assert ir.evaluation().verdict == "rounding"


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        (lambda: tf.Gemma2Config(**TEXT, attn_logit_softcapping=4.0), "softcap"),
        (lambda: tf.GptOssConfig(**TEXT, num_local_experts=2, num_experts_per_tok=1), "sinks"),
        (lambda: tf.BloomConfig(vocab_size=320, hidden_size=128, n_layer=2, n_head=4), "attn_mask"),
        (
            lambda: tf.GPTNeoConfig(
                vocab_size=320,
                hidden_size=64,
                num_layers=2,
                num_heads=4,
                window_size=4,
                attention_types=[[["global", "local"], 1]],
            ),
            "attn_mask",
        ),
    ],
)
def test_eager_attention_is_found_with_its_formula(config, feature):
    model = randomise(tf.AutoModel.from_config(config(), attn_implementation="eager"))
    nodes = ToyModel(model, batch(12, padding=0), mode="hooks").evaluation().nodes
    assert [
        (node.finding.verdict, feature in node.spec, node.tensors["query"].shape[:2])
        for node in nodes
    ] == [("rounding", True, (2, 4))] * 2


def test_pixtral_takes_keyword_inputs():
    model = randomise(tf.PixtralVisionModel(tf.PixtralVisionConfig(**VISION)))
    inputs = {"pixel_values": torch.randn(2, 3, 70, 56), "image_sizes": [(70, 28), (42, 56)]}
    nodes = ToyModel(model, inputs, mode="hooks").evaluation().nodes
    assert [node.finding.verdict for node in nodes] == ["rounding"] * 3
    assert not nodes[0].steps["masked_weights"][0, :, :10, 10:].any()


class Careless(nn.Module):
    is_causal = True

    def __init__(self, attend):
        super().__init__()
        self.embed, self.attend = nn.Embedding(300, 16), attend

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)[:, None]
        return self.attend(x, attention_mask[:, None, None])


@pytest.mark.parametrize(
    ("attend", "keywords"),
    [
        (lambda x, mask: F.scaled_dot_product_attention(x, x, x), {}),
        (
            lambda x, mask: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5),
            {"is_causal": True, "scale": 0.5},
        ),
        (
            lambda x, mask: ((x @ x.mT / 8).tanh() * 2).softmax(-1) @ x,
            {"scale": 0.25, "softcap": 2.0},
        ),
    ],
)
def test_a_nodes_spec_holds_the_keywords_that_repeat_its_check(attend, keywords):
    (node,) = ToyModel(Careless(attend), batch(8), mode="hooks").evaluation().nodes
    assert node.spec == keywords
    assert check_attention(*node.tensors.values(), **node.spec).verdict == "rounding"


@pytest.mark.parametrize("mode", ["hooks", "export"])
@pytest.mark.parametrize(
    "add",
    [
        lambda products, bias: torch.add(products, bias, alpha=0.5),
        lambda products, bias: torch.add(bias, products, alpha=0.25),
    ],
    ids=["on the bias", "on the products"],
)
def test_the_factor_of_an_addition_is_part_of_the_formula(add, mode):
    def attend(x, mask):
        bias = torch.arange(8.0) * mask
        return add(x @ x.mT / 8, bias).softmax(-1) @ x

    assert ToyModel(Careless(attend), batch(8), mode=mode).evaluation().verdict == "rounding"


def test_a_mask_that_hides_nothing_and_the_keys_that_it_lets_through_are_warned_of():
    model = Careless(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask.float()))
    (node,) = ToyModel(model, batch(8)).evaluation().nodes
    assert [warning.split()[0] for warning in node.warnings] == ["A", "Padded", "Future"]


def test_an_unknown_formula_or_no_attention_is_not_a_pass():
    squared = Careless(lambda x, mask: (x @ x.mT).square().softmax(-1) @ x)
    assert [node.finding.verdict for node in ToyModel(squared, batch(8)).evaluation().nodes] == [
        "unchecked"
    ]
    assert ToyModel(Careless(lambda x, mask: x), batch(8)).evaluation().verdict == "unchecked"


def test_a_failed_export_says_why_and_offers_hooks():
    model = Careless(
        lambda x, mask: (
            F.scaled_dot_product_attention(x, x, x, is_causal=True) if x.sum() < 1e9 else x
        )
    )
    with pytest.raises(UnsupportedError, match=r"data-dependent.*mode='hooks'"):
        ToyModel(model, batch(8))
    assert ToyModel(model, batch(8), mode="hooks").evaluation().verdict == "rounding"


def test_a_length_that_would_take_another_branch_is_refused():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 else x - 1

    shapes = {"x": {0: torch.export.Dim("length", min=2, max=64)}}
    ir = ToyModel(Branching(), (torch.zeros(5),), dynamic_shapes=shapes)
    assert ir.predict(torch.zeros(7)).output.tolist() == [1] * 7
    with pytest.raises(InputError, match="do not fit the graph"):
        ir.predict(torch.zeros(6))
