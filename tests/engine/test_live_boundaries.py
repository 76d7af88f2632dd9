"""Shadow mode on engines whose modules end elsewhere than transformers' do."""

from unittest import mock

import pytest

from scripts.benchmarks.whole_model.planting import planted
from tests.engine.test_whole_model import generate, shadowed, wrong
from tests.support import checkpoints
from tests.support.engines import offline
from tests.support.in_process import load_model_class
from tests.support.traces import toy_json
from tests.verify import boundary_models
from tests.verify.boundary_models import scaled

ALL = {"shadow_budget": "all"}


def report(llm, trace, tokens=3):
    generate(llm, tokens)
    llm.collective_rpc("vllm_toy_flush")
    return toy_json("report", trace)[1]


def verdicts(found):
    return {part["name"]: part["verdict"] for part in found["parts"]}


def module(llm, path):
    return llm.apply_model(lambda model: model.get_submodule(path))[0]


@pytest.mark.parametrize(
    ("name", "sharing"),
    [("gemma4_experts", []), pytest.param("gemma4_shared", [2, 3], marks=pytest.mark.thorough)],
)
def test_gemma_4_passes_until_its_embedding_loses_its_scale(tmp_path, name, sharing):
    trace = tmp_path / "trace"
    with shadowed(boundary_models.write(tmp_path / "model", name), trace, ALL) as llm:
        sound = report(llm, trace)
        decoder = module(llm, "model.self_decoder")
        with mock.patch.object(decoder, "normalizer", decoder.normalizer**0):
            faulty = report(llm, trace, 1)
    unjudged = {name: x for name, x in verdicts(sound).items() if x != "rounding"}
    assert unjudged == {f"model.layers.{index}.self_attn": "unchecked" for index in sharing}
    assert len(sound["parts"]) > 20
    assert next(iter(wrong(faulty).items())) == ("model.embed_tokens", "gain")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "path", "part"),
    [
        ("hrm", "model.L_module.layers.1.mlp", "model.L_module.layers.1.mlp"),
        ("dory", "backbone.layers.3.mixer", "model.layers.1.mlp"),
    ],
)
def test_a_wrong_mlp_in_a_loop_is_named(tmp_path, name, path, part):
    trace = tmp_path / "trace"
    with shadowed(boundary_models.write(tmp_path / "model", name), trace, ALL) as llm:
        sound = report(llm, trace)
        with planted(llm, "too_large", path):
            faulty = report(llm, trace)
    assert (wrong(sound), verdicts(sound)[part]) == ({}, "rounding")
    assert wrong(faulty) == {part: "gain"}


@pytest.mark.thorough
def test_a_factor_that_only_moves_past_the_last_norm(checkpoint, tmp_path):
    with (
        shadowed(checkpoint("qwen3"), tmp_path, ALL) as llm,
        scaled(module(llm, "model.norm"), 2),
        scaled(module(llm, "logits_processor"), 0.5),
    ):
        found = report(llm, tmp_path)
    assert set(verdicts(found).values()) == {"rounding"}


@pytest.mark.thorough
def test_fused_norms_and_direct_calls_on_two_ranks(tmp_path):
    attention = "model.layers.3.self_attn"
    mlp = "model.layers.1.mlp"
    trace = tmp_path / "trace"
    checkpoints.write_decoder(tmp_path / "model", "qwen3_next", mlp_only_layers=[0, 1, 2])
    load_model_class(tmp_path / "model")
    with offline(
        tmp_path / "model",
        {"replace": False, "shadow": trace, "shadow_model": True} | ALL,
        dtype="bfloat16",
        tensor_parallel_size=2,
        worker_extension_cls="tests.verify.boundary_models.Fusing",
    ) as llm:
        llm.collective_rpc("fuse")
        sound = report(llm, trace)
        with planted(llm, "undivided", mlp):
            faulty = report(llm, trace)
        llm.collective_rpc("forget_all_reduce", args=("model.layers.3.post_attention_layernorm",))
        unreduced = report(llm, trace)
    unjudged = [name for name, verdict in verdicts(sound).items() if verdict != "rounding"]
    assert unjudged == [f"model.layers.{index}.linear_attn" for index in range(3)]
    assert wrong(faulty) == {mlp: "gain"}
    assert list(wrong(unreduced))[:2] == [mlp, attention]
