"""What transformers applies in each layer, read from configurations without weights."""

import json

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import TEXT
from vllm_toy.oracle.attention.layer_options import _AttentionTracer, read_options
from vllm_toy.reference.source import NoReference, OwnError, Source


def options_of(folder, model_type, **fields):
    tf.AutoConfig.for_model(model_type, **fields).save_pretrained(folder)
    layers = read_options(Source(str(folder), max_model_len=256)).layers
    return {depth: applied.options for (depth,), applied in layers.items()}


@settings(max_examples=8)
@given(
    slides=st.lists(st.booleans(), min_size=1, max_size=4),
    window=st.integers(1, 600),
    softcap=st.none() | st.floats(0.5, 100),
    scalar=st.integers(1, 300),
)
def test_each_layer_has_the_options_of_its_type(tmp_path_factory, slides, window, softcap, scalar):
    fields = {
        "num_hidden_layers": len(slides),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "sliding_window": window,
        "attn_logit_softcapping": softcap,
        "query_pre_attn_scalar": scalar,
    }
    found = options_of(tmp_path_factory.mktemp("gemma2"), "gemma2", **TEXT | fields)
    assert list(found.values()) == [(scalar**-0.5, window if x else None, softcap) for x in slides]


def test_a_scale_may_differ_by_layer(tmp_path):
    fields = {"n_layer": 3, "n_embd": 64, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}
    found = options_of(tmp_path, "gpt2", **fields)
    assert [x.scale for x in found.values()] == pytest.approx([1 / 4, 1 / 8, 1 / 12])


def test_a_rope_that_branches_on_the_length_and_quantised_weights_are_no_obstacle(tmp_path):
    fields = {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
        "quantization_config": {"quant_method": "bitsandbytes"},
        "sliding_window": 7,
    }
    assert options_of(tmp_path, "mistral", **TEXT | fields)[1] == (32**-0.5, 7, None)


def test_chunks_are_not_taken_for_a_window(tmp_path):
    fields = {"num_hidden_layers": 4, "attention_chunk_size": 32, "num_local_experts": 2}
    assert options_of(tmp_path, "llama4_text", **TEXT | fields) == {3: (32**-0.5, None, None)}


def test_the_callers_random_numbers_are_left_alone(tmp_path):
    before = torch.get_rng_state()
    options_of(tmp_path, "llama", **TEXT)
    assert torch.equal(torch.get_rng_state(), before)


def test_remote_code_is_not_run_even_if_the_engine_trusts_it(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(NoReference, match=r"runs code of its own$"):
        read_options(Source(str(tmp_path), trust_remote_code=True))


@pytest.mark.parametrize("depth", [0, 1])
def test_an_error_of_ours_is_not_laid_on_transformers(tmp_path, monkeypatch, depth):
    def applied(self, module, *rest, sound=_AttentionTracer._applied):
        return 1 / 0 if module.layer_idx == depth else sound(self, module, *rest)

    monkeypatch.setattr(_AttentionTracer, "_applied", applied)
    with pytest.raises(OwnError, match="ZeroDivisionError"):
        options_of(tmp_path, "llama", **TEXT)


def test_an_error_of_transformers_is_its_own(tmp_path):
    with pytest.raises(NoReference, match="transformers cannot run it"):
        options_of(tmp_path, "llama", **TEXT | {"hidden_act": "unknown"})
