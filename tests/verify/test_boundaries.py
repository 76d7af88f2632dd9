"""Where an engine's modules end elsewhere than transformers', that is no bug, and a fault is."""

import functools
from unittest import mock

import pytest

import vllm_toy
from tests.support.engines import offline
from tests.support.in_process import load_model_class
from tests.support.traces import toy_json
from tests.verify import boundary_models
from tests.verify.boundary_models import scaled
from tests.verify.engines import (
    OPTIONS,
    SHORT,
    assert_all_is_rounding,
    engine,
    with_fault,
    wrong_parts,
)

pytestmark = pytest.mark.engine

TWO = SHORT[:2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: boundary_models.write(tmp_path_factory.mktemp(name), name))


def module(llm, path):
    return llm.apply_model(lambda model: model.get_submodule(path))[0]


def names(found):
    return {part.name for part in found.parts}


def test_gemma_4_with_experts(model):
    with engine(model("gemma4_experts")) as llm:
        sound = vllm_toy.verify(llm, TWO)
        decoder = module(llm, "model.self_decoder")
        with mock.patch.object(decoder, "normalizer", decoder.normalizer**0):
            unscaled = vllm_toy.verify(llm, TWO)
        with scaled(module(llm, "model.layers.1.router"), 1.5):
            misrouted = vllm_toy.verify(llm, TWO)
    assert_all_is_rounding(sound)
    assert {"model.layers.1.experts", "model.layers.1.pre_feedforward_layernorm_2"} <= names(sound)
    assert wrong_parts(unscaled) == {"model.embed_tokens": "gain"}
    assert list(wrong_parts(misrouted)) == ["model.layers.1.experts"]


def test_gemma_4_with_shared_keys_and_inputs_to_each_layer(model, tmp_path):
    attention = "model.layers.3.self_attn"
    table = "model.embed_tokens_per_layer"
    with engine(model("gemma4_shared")) as llm:
        sound = vllm_toy.verify(llm, TWO)
        in_attention = with_fault(llm, "softmax_scale", attention, TWO, save=tmp_path)
        in_table = with_fault(llm, "too_large", table, TWO)
    assert_all_is_rounding(sound)
    assert wrong_parts(in_attention) == {attention: "scale"}
    assert toy_json("check", in_attention.first.case)[0] == 1
    assert wrong_parts(in_table) == {table: "gain"}


def test_layers_that_skip_a_prompts_tokens(model):
    mlp = "model.layers.3.mlp"
    with engine(model("gemma4_shared"), kv_sharing_fast_prefill=True) as llm:
        sound = vllm_toy.verify(llm, SHORT)
        faulty = with_fault(llm, "too_large", mlp, TWO)
        # From vLLM 0.36 on, this layer computes only keys and values for a prompt's tokens.
        with_cache = with_fault(llm, "too_large", "model.layers.1.self_attn", TWO)
    assert_all_is_rounding(sound)
    assert wrong_parts(with_cache) == {"model.layers.1.self_attn": "gain"}
    assert "--kv-sharing-fast-prefill" in str(sound)
    assert wrong_parts(faulty) == {mlp: "gain"}


def test_a_head_that_scales_and_layers_that_are_split_in_two(model):
    with engine(model("dory")) as llm:
        sound = vllm_toy.verify(llm, TWO)
        faulty = with_fault(llm, "too_large", "backbone.layers.3.mixer", TWO)
    assert_all_is_rounding(sound)
    assert wrong_parts(faulty) == {"model.layers.1.mlp": "gain"}


def test_a_looped_model_with_two_stacks(model, tmp_path):
    mlp = "model.L_module.layers.1.mlp"
    with engine(model("hrm")) as llm:
        sound = vllm_toy.verify(llm, TWO)
        faulty = with_fault(llm, "too_large", mlp, TWO, save=tmp_path)
        stream = with_fault(llm, "stream_too_large", "model.H_module.layers.0", TWO)
    assert_all_is_rounding(sound)
    assert wrong_parts(faulty) == {mlp: "gain"}
    assert toy_json("check", faulty.first.case)[0] == 1
    assert list(wrong_parts(stream)) == ["model.H_module.layers.0"]


def test_a_factor_that_only_moves_across_a_boundary(checkpoint):
    with engine(checkpoint("granite_scaled")) as llm:
        layer = module(llm, "model.layers.1")
        with (
            scaled(layer.self_attn, 1.05),
            scaled(layer.mlp, 1.05),
            mock.patch.object(layer, "residual_multiplier", layer.residual_multiplier / 1.05),
        ):
            in_a_layer = vllm_toy.verify(llm, TWO)
        with scaled(module(llm, "model.norm"), 2), scaled(module(llm, "logits_processor"), 0.5):
            at_the_end = vllm_toy.verify(llm, TWO)
    assert_all_is_rounding(in_a_layer)
    assert_all_is_rounding(at_the_end)


@pytest.mark.thorough
def test_an_all_reduce_that_is_missing_or_only_put_off(checkpoint):
    attention = "model.layers.0.self_attn"
    options = OPTIONS | {"worker_extension_cls": "tests.verify.boundary_models.Fusing"}
    load_model_class(checkpoint("qwen3"))
    with offline(checkpoint("qwen3"), tensor_parallel_size=2, **options) as llm:
        llm.collective_rpc("set_reducing", args=(f"{attention}.o_proj", False))
        missing = vllm_toy.verify(llm, TWO)
        llm.collective_rpc("fuse")
        put_off = vllm_toy.verify(llm, TWO)
    assert list(wrong_parts(missing)) == [attention]
    assert_all_is_rounding(put_off)
