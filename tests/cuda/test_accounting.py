"""Every planned check is made or counted, whichever way a model calls attention."""

import contextlib

import pytest

from tests.cuda import engines
from tests.cuda.engines import BLOCK_SIZE, TRITON, Setup
from tests.cuda.expect import assert_all_checked, assert_like_transformers, assert_sound, bugs
from tests.support.traces import toy, toy_json

LAYER = "model.layers.0.self_attn.attn"
FUSED = "tests.cuda.variants:fused_cache_write"
FLASHINFER = "tests.cuda.variants:flashinfer_metadata"
PER_HEAD = "tests.cuda.variants:scales_per_head"


@pytest.fixture
def engine(bed):
    return bed(engines.TRITON_BFLOAT16)


def run_with(engine, *planted, prefix=0):
    """A prefill and two decode steps, after a cached prefix of this many tokens."""
    start = engine.prompt(prefix)
    if start:
        engine.generate([start + engine.prompt(1)], 1)
    with contextlib.ExitStack() as stack:
        for fault in planted:
            stack.enter_context(engine.planted(fault, LAYER))
        with engine.watch() as run:
            run.choices = engine.generate([start + engine.prompt(20)], 3)
    assert run.pieces[0].start == prefix
    return run


def histories(run):
    return {record.history for record in run.attention if record.layer == LAYER}


def test_flashinfers_metadata_needs_no_block_table(engine):
    run = run_with(engine, FLASHINFER, prefix=BLOCK_SIZE)
    assert_sound(engine, run)
    assert histories(run) == {"cache"}
    assert bugs(run_with(engine, FLASHINFER, "lost_write")) == {LAYER: {"kv_history"}}


def test_a_call_without_keys_takes_them_from_the_cache(engine):
    run = run_with(engine, FUSED)
    assert_like_transformers(engine, run.choices)
    assert_sound(engine, run)
    assert histories(run) == {"cache"}
    assert bugs(run_with(engine, FUSED, "scale")) == {LAYER: {"scale"}}


@pytest.mark.parametrize(
    ("planted", "prefix", "count"), [((), BLOCK_SIZE, 2 * 3), ((FUSED,), 0, 3)], ids=str
)
def test_keys_in_an_unknown_cache_are_counted(engine, planted, prefix, count):
    engine.call("forget_the_cache_layout")
    try:
        run = run_with(engine, *planted, prefix=prefix)
    finally:
        engine.call("unplant")
    assert (run.skipped, run.errors, bugs(run)) == ({"no_history": count}, 0, {})


def test_a_layer_that_is_never_called_is_counted_in_the_report_and_the_metrics(engine):
    run = run_with(engine, "never_called")
    assert (run.skipped, run.errors) == ({"not_called": 3}, 0)
    assert toy_json("report", engine.trace)[1]["skipped"]["not_called"] == 3
    assert "Checks not made, because the step did not call" in toy("report", engine.trace)[1]
    assert engine.server.metric('vllm_toy_shadow_skipped_total{reason="not_called"}') == 3


def test_a_token_that_a_call_lacks_is_a_bug(engine):
    with engine.planted("last_token_left_out", LAYER), engine.watch() as run:
        engine.generate([engine.prompt(20)], 1)
    assert bugs(run) == {LAYER: {"tokens_dropped"}}
    assert run.skipped == {"no_tokens": 1}
    assert "positions 19," in next(str(r.finding) for r in run.records if r.failed)


@pytest.mark.parametrize("also", [(), (FUSED,)], ids=["plain", "fused"])
def test_a_wrong_slot_mapping_is_named(engine, also):
    run = run_with(engine, *also, "slots_shifted")
    assert "wrong_slot" in bugs(run)[LAYER]
    assert bugs(run).keys() == {LAYER}
    assert engine.server.metric('vllm_toy_shadow_causes_total{cause="wrong_slot"}') > 0
    assert engine.server.metric("vllm_toy_shadow_worst_budget_ratio") == float("inf")


def test_float8_scales_per_head(bed):
    engine = bed(engines.TRITON_FLOAT8)
    assert_sound(engine, run_with(engine, PER_HEAD))
    faulty = run_with(engine, "last_row_unwritten", PER_HEAD)
    assert_all_checked(engine, faulty)
    assert bugs(faulty) == {LAYER: {"output_unwritten"}}


@pytest.mark.thorough
def test_a_diffusion_model_is_listed_as_unchecked(bed):
    engine = bed(Setup("diffusion", TRITON, "bfloat16"))
    assert engine.server.complete(engine.prompt(20))["usage"]["completion_tokens"]
    engine.call("vllm_toy_flush")
    code, report = toy_json("report", engine.trace)
    assert (code, report["errors"]) == (3, 0)
    assert all("diffusion" in layer["unchecked"] for layer in report["layers"])


@pytest.mark.thorough
def test_a_second_call_of_one_layer_in_a_step_is_counted(bed):
    engine = bed(Setup("looped", TRITON, "bfloat16"))
    with engine.watch() as run:
        engine.generate([engine.prompt(20)], 3)
    assert (run.skipped, run.errors, bugs(run)) == ({"called_again": 2 * 3}, 0, {})
