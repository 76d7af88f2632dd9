"""The workbench says which layers it cannot see into, and which features an input leaves idle."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from tests.support.checkpoints import TEXT, randomise, write_decoder
from tests.support.traces import toy, toy_json
from tests.workbench.models import gemma3, llama
from vllm_toy import ToyModel
from vllm_toy.errors import UnsupportedError

TOKENS = torch.arange(20, 28)[None]


def evaluation(model, inputs=TOKENS, mode="hooks"):
    return ToyModel(model, inputs, mode=mode, keep=()).evaluation()


def generated(model_type, **settings):
    config = tf.AutoConfig.for_model(model_type, **TEXT | settings)
    return randomise(tf.AutoModel.from_config(config, attn_implementation="eager"))


def test_inspect_does_not_pass_a_model_that_is_mostly_linear_attention(tmp_path):
    write_decoder(tmp_path / "model", "qwen3_next")
    trace = tmp_path / "trace"
    code, report = toy_json("inspect", tmp_path / "model", "--prompt", "one two", "--save", trace)
    assert (code, report["verdict"]) == (3, "unchecked")
    layers = [(layer["name"], layer["index"], layer["verdict"]) for layer in report["layers"]]
    linear = [(f"layers.{index}.linear_attn", index, "unchecked") for index in range(3)]
    assert layers == [*linear, ("layers.3.self_attn", 3, "rounding")]
    assert "GatedDeltaNet" in report["layers"][0]["unchecked"]
    assert toy("diff", trace, trace)[0] == 3
    code, out, _ = toy("report", trace, "--min-coverage", 0.25)
    assert code == 0
    assert "in 1 of 4 layers" in out.splitlines()[-1]


MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_d_ssm": 64}


@pytest.mark.parametrize(
    ("model_type", "settings", "unchecked", "verdict"),
    [
        ("mamba", {}, ["layers.0.mixer", "layers.1.mixer"], "unchecked"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, ["layers.0.conv"], "rounding"),
        ("falcon_h1", MAMBA, ["layers.0.mamba", "layers.1.mamba"], "rounding"),
        ("mixtral", {"num_local_experts": 4}, [], "rounding"),
    ],
)
def test_other_mixers_of_transformers(model_type, settings, unchecked, verdict):
    found = evaluation(generated(model_type, **settings))
    assert [layer.module for layer in found.unchecked] == unchecked
    assert found.verdict == verdict


def test_generate_refuses_a_model_with_blocks_that_cache_no_keys():
    config = tf.AutoConfig.for_model("lfm2", **TEXT, layer_types=["conv", "full_attention"])
    model = randomise(tf.AutoModelForCausalLM.from_config(config))
    with pytest.raises(UnsupportedError, match="keys and values in every block"):
        next(ToyModel(model, TOKENS, mode="hooks").generate(TOKENS))


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.mix(self.project(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        mixers = [lambda x: x.cumsum(1), lambda x: F.scaled_dot_product_attention(x, x, x)]
        mixers += [lambda x: x.roll(1, 1), lambda x: x.flip(1)]
        self.blocks = nn.ModuleList(map(Block, mixers))

    def forward(self, x):
        for block in self.blocks[:3]:
            x = block(x)
        return x


@pytest.mark.parametrize("mode", ["hooks", "export"])
def test_a_mixer_with_no_telling_name_is_found_if_it_ran(mode):
    found = evaluation(Stack(), torch.randn(1, 5, 8), mode)
    assert [layer.module for layer in found.unchecked] == ["blocks.0", "blocks.2"]
    assert found.verdict == "unchecked"
    assert "blocks.2: unchecked" in str(found)
    assert "attention only, in 1 of 3 layers" in str(found)


def test_blocks_in_a_bare_sequential_are_layers_and_its_other_steps_are_not():
    model = nn.Sequential(nn.Linear(8, 8), *Stack().blocks[:2], nn.LayerNorm(8))
    found = evaluation(model, torch.randn(1, 5, 8))
    assert [layer.module for layer in found.unchecked] == ["1"]


@pytest.mark.parametrize(("length", "idle"), [(6, ("window",)), (7, ())])
def test_a_window_is_exercised_once_it_hides_a_key(length, idle):
    sliding, full = evaluation(gemma3(), TOKENS[:, :length]).nodes
    assert (sliding.finding.not_exercised, full.finding.not_exercised) == (idle, ())
    assert not sliding.warnings


def test_a_window_that_the_mask_ignores_is_warned_of():
    model = llama()
    model.model.layers[1].self_attn.sliding_window = 7
    first, second = evaluation(model).nodes
    assert not first.warnings
    assert second.warnings == ("Keys outside the layer's window of 7 get weight.",)


def test_a_softcap_that_is_out_of_reach_or_not_applied_is_reported():
    def idle_features(cap):
        model = generated("gemma2", attn_logit_softcapping=cap)
        return evaluation(model).nodes[0].finding.not_exercised

    assert "softcap" in idle_features(1e6)
    assert "softcap" not in idle_features(1.0)
    model = llama()
    model.model.layers[0].self_attn.attn_logit_softcapping = 1.0
    assert "applies none" in evaluation(model).nodes[0].warnings[0]


def test_inspect_and_report_name_a_window_that_one_sentence_never_fills(tmp_path):
    write_decoder(tmp_path / "model", "gemma3", sliding_window=512)
    page = tmp_path / "page.html"
    trace = tmp_path / "trace"
    code, out, _ = toy("inspect", tmp_path / "model", "--save", trace, "--html", page)
    assert code == 0
    assert "window not exercised" in out
    assert "window not exercised" in page.read_text("utf-8")
    layers = toy_json("report", trace)[1]["layers"]
    assert [layer["not_exercised"] for layer in layers] == [["window"], []]
    toy("inspect", tmp_path / "model", "--prompt", "ab " * 200, "--save", trace)
    assert "not exercised" not in toy("report", trace)[1]
