import pytest
import torch

from tests.workbench.models import batch, gemma3, llama
from vllm_toy import ToyModel

LAYER = "model.layers.1"


def misread(weight):
    weight.mul_(1e-4)[0::2] = 0


@pytest.mark.parametrize("mode", ["export", "hooks"])
@pytest.mark.parametrize(
    ("build", "parameter", "spoil", "symptom", "words"),
    [
        (llama, "input_layernorm.weight", torch.Tensor.zero_, "dead", "every element is zero"),
        (
            gemma3,
            "input_layernorm.weight",
            lambda weight: weight.fill_(-1),
            "dead",
            "every element is zero",
        ),
        (
            gemma3,
            "self_attn.v_proj.weight",
            misread,
            "dead",
            "every other one of the channels, which suggests a misread dtype",
        ),
        (
            llama,
            "self_attn.v_proj.weight",
            lambda weight: weight[32:].zero_(),
            "many_zeros",
            "heads 2-3",
        ),
        (
            llama,
            "self_attn.k_proj.weight",
            lambda weight: weight[3].fill_(torch.nan),
            "non_finite",
            "Did its values load?",
        ),
    ],
)
def test_the_parameter_is_named(mode, build, parameter, spoil, symptom, words):
    model = build("eager")
    spoil(model.get_parameter(f"{LAYER}.{parameter}").data)
    evaluation = ToyModel(model, batch(12), mode=mode).evaluation()
    healthy, sick = evaluation.nodes
    assert healthy.origin is None
    assert (sick.origin.symptom, sick.origin.parameter) == (symptom, f"{LAYER}.{parameter}")
    assert sick.origin.module.startswith(f"{LAYER}.{parameter.rpartition('.')[0]}")
    assert words in str(sick.origin)
    assert sick.finding.verdict != "bug"
    assert "The model is unhealthy" in str(evaluation)


def test_a_dead_embedding_is_found_from_the_last_layer():
    model = llama()
    model.model.embed_tokens.weight.data.zero_()
    last = ToyModel(model, batch(12), mode="hooks").evaluation().nodes[-1]
    assert last.origin.parameter == "model.embed_tokens.weight"
    assert {"dead_query", "many_zeros", "uniform_attention"} <= set(last.finding.health)


def test_an_overflow_is_put_on_the_module_and_not_on_a_parameter():
    model = llama().half()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    origin = ToyModel(model, batch(12), mode="hooks").evaluation().nodes[1].origin
    assert (origin.symptom, origin.module, origin.parameter) == (
        "non_finite",
        "model.layers.0.mlp.down_proj",
        None,
    )
    assert "overflow" in str(origin)
