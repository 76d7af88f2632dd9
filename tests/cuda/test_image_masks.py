"""Gemma 3's image mask in vLLM's Triton kernel. The generated model's images are 36 tokens."""

import json

import pytest

from tests.cuda import expect
from tests.cuda.engines import TRITON, Setup, start
from tests.support.inputs import messages, noise_images

pytestmark = pytest.mark.thorough

LAYERS = [f"language_model.model.layers.{depth}.self_attn.attn" for depth in range(2)]


def gemma(model_of, folder, window):
    overrides = json.dumps({"text_config": {"sliding_window": window}})
    flags = ("--no-toy-shadow-model", "--max-num-batched-tokens", "48", "--hf-overrides", overrides)
    setup = Setup("gemma3_vision", TRITON, "bfloat16", blocks=32, flags=flags)
    return start(model_of(setup.family), setup, folder)


def describe(engine, seed):
    with engine.watch() as run:
        engine.server.chat(messages(noise_images(seed)[:1]), max_tokens=2)
    run.records = [record for record in run.records if record.kind == "decoder"]
    assert run.errors == 0
    return run


def test_a_sound_run_passes_and_a_planted_fault_is_named(model_of, tmp_path):
    with gemma(model_of, tmp_path, window=40) as engine:
        runs = [describe(engine, seed=0), describe(engine, seed=0)]
        with engine.planted("scale", LAYERS[0]):
            faulty = describe(engine, seed=1)
    assert not any(map(expect.bugs, runs))
    in_images = [x for x in runs[0].attention if "image_mask" not in x.finding.not_exercised]
    assert {record.layer for record in in_images} == set(LAYERS)
    assert expect.bugs(faulty) == {LAYERS[0]: {"scale"}}


def test_an_image_longer_than_the_window_is_a_bug_of_vllm(model_of, tmp_path):
    """Its runner then leaves the image causal in every layer, and transformers does not."""
    with gemma(model_of, tmp_path, window=24) as engine:
        run = describe(engine, seed=0)
    assert expect.bugs(run) == {layer: {"causal_spurious"} for layer in LAYERS}
