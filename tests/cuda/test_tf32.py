"""Triton multiplies float32 in TF32. That is allowed for, said once, and hides no fault."""

import pytest

from tests.cuda import engines
from tests.cuda.engines import TRITON, Setup
from tests.cuda.expect import assert_sound, bugs
from tests.support.engines import offline
from tests.support.inputs import messages, noise_images
from tests.support.traces import toy, toy_json

LAYER = "model.layers.1.self_attn.attn"


def formats(run):
    return {record.finding.dtype for record in run.attention}


def test_it_is_reported_once_and_only_where_it_applies(bed):
    engine = bed(engines.TRITON_FLOAT32)
    with engine.watch() as run:
        engine.generate([engine.prompt(30)], 3)
    assert_sound(engine, run)
    assert formats(run) == {"tf32"}
    assert engine.server.log.count("in TF32") == 1
    assert toy("report", engine.trace)[1].count("in TF32") == 1
    for setup in (engines.TRITON_BFLOAT16, engines.FLEX_FLOAT32):
        assert toy_json("report", bed(setup).trace)[1]["by_design"] == []


def test_a_fault_is_named_and_its_case_replays(bed):
    engine = bed(engines.TRITON_FLOAT32)
    with engine.planted("scale", LAYER), engine.watch() as run:
        engine.generate([engine.prompt(30)], 2)
    assert bugs(run) == {LAYER: {"scale"}}
    saved = next(record for record in run.records if record.case)
    code, finding = toy_json("check", f"{saved.run}/{saved.case}")
    assert (code, finding["causes"][0], finding["dtype"]) == (1, "scale", "tf32")


@pytest.mark.thorough
def test_without_tf32_the_budget_is_float32s(model_of, tmp_path):
    setup = engines.TRITON_FLOAT32
    with engines.start(model_of("gemma2"), setup, tmp_path, TRITON_F32_DEFAULT="ieee") as engine:
        with engine.watch() as run:
            engine.generate([engine.prompt(30)], 2)
        assert_sound(engine, run)
    assert formats(run) == {"float32"}


@pytest.mark.thorough
def test_a_tower_on_triton_is_allowed_it_too(bed):
    flags = ("--mm-encoder-attn-backend", TRITON, "--skip-mm-profiling")
    engine = bed(Setup("pixtral", TRITON, "float32", flags=flags))
    with engine.watch() as run:
        engine.server.chat(messages(noise_images(0, [(64, 96)])), max_tokens=1)
    assert_sound(engine, run)
    assert {record.kind for record in run.attention} == {"vision", "decoder"}
    assert formats(run) == {"tf32"}


@pytest.mark.thorough
def test_diff_against_the_host_finds_no_bug(bed, tmp_path):
    from vllm import SamplingParams

    engine = bed(Setup("gemma2", TRITON, "float32", flags=("--toy-shadow-parity",)))
    prompt = engine.prompt(30)
    engine.generate([prompt], 1)
    with offline(engine.model, {"shadow": tmp_path, "shadow_parity": True}) as llm:
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))
    code, diff = toy_json("diff", tmp_path, engine.trace)
    assert (code, len(diff["layers"])) == (0, 2)
    assert diff["layers"][0]["differences"]["output"] > 1e-4
