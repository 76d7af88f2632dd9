"""Faults beneath the taps are caught, in their own layer and under their own name."""

import pytest

from tests.cuda import engines
from tests.cuda.engines import TRITON, Setup, thorough
from tests.cuda.expect import assert_all_checked, bugs, logprob_error, tolerance
from tests.support.traces import toy_json

LAYER = "model.layers.1.self_attn.attn"  # It has a window of 24 tokens.
CAUSES = {
    "scale": "scale",
    "window_dropped": "window_dropped",
    "window_off_by_one": "window_off_by_one",
    "head_order": "gqa_order",
    "last_row_unwritten": "output_unwritten",
    "lost_write": "kv_history",
    "overwritten_slot": "kv_history",
}
SETUPS = [
    engines.TRITON_BFLOAT16,
    engines.FLEX_BFLOAT16,
    thorough(engines.TRITON_FLOAT32),
    thorough(engines.FLEX_FLOAT32),
]


def assert_named(engine, fault, layer, cause, lengths=(30,)):
    with engine.planted(fault, layer), engine.watch() as run:
        engine.generate([engine.prompt(length) for length in lengths], 2)
    assert_all_checked(engine, run)
    assert bugs(run) == {layer: {cause}}
    return run


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_fault_is_named(bed, setup, fault):
    assert_named(bed(setup), fault, LAYER, CAUSES[fault])


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_another_requests_blocks_are_named(bed, setup):
    # The first prompt takes two steps, so that the second arrives while it is still running.
    layer = "model.layers.0.self_attn.attn"
    assert_named(bed(setup), "block_table_of_first_row", layer, "kv_history", lengths=(40, 12))


def test_an_ignored_block_table_is_named(bed):
    # Not on FlexAttention, which would take block 0 for padding and not read it.
    assert_named(bed(engines.TRITON_BFLOAT16), "block_table_ignored", LAYER, "kv_history")


@pytest.mark.parametrize("fault", ["window_dropped", "lost_write"])
def test_a_float8_cache_hides_no_fault(bed, fault):
    assert_named(bed(engines.TRITON_FLOAT8), fault, LAYER, CAUSES[fault])


@pytest.mark.parametrize("fault", ["window_dropped", "head_order", "scale_by_half"])
def test_a_float8_cache_hides_no_fault_in_decode(bed, fault):
    engine = bed(engines.TRITON_FLOAT8)
    with engine.planted(f"{fault}_in_decode", LAYER), engine.watch() as run:
        engine.generate([engine.prompt(31)], 5)
    decodes = [record for record in run.attention if record.phase == "decode"]
    assert [record.finding.verdict for record in decodes if record.layer == LAYER] == ["bug"] * 4
    assert bugs(run).keys() == {LAYER}


@pytest.mark.parametrize(
    ("setup", "layer", "fault"),
    [
        (engines.TRITON_BFLOAT16, LAYER, "softcap_dropped"),
        thorough(Setup("granite", TRITON, "bfloat16"), LAYER, "sinks_dropped"),
        thorough(
            Setup("bloom", TRITON, "bfloat16", blocks=8),
            "transformer.h.1.self_attention.attn",
            "alibi_dropped",
        ),
    ],
    ids=str,
)
def test_a_dropped_term_is_named_and_reproduces_from_its_case(bed, setup, layer, fault):
    run = assert_named(bed(setup), fault, layer, cause=fault)
    saved = next(record for record in run.records if record.case)
    code, finding = toy_json("check", f"{saved.run}/{saved.case}")
    assert code == 1
    assert finding["causes"][0] == fault


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("decoder_pairing", "rope_pairing"), ("built_with_wrong_theta", "rope_scaling")],
)
def test_a_wrong_rope_is_named(bed, fault, cause):
    engine = bed(engines.TRITON_BFLOAT16)
    fault = f"tests.support.faults:{fault}"
    with engine.planted(fault, LAYER.removesuffix(".attn")), engine.watch() as run:
        engine.generate([engine.prompt(30)], 1)
    assert bugs(run) == {LAYER: {cause}}


@pytest.mark.parametrize("setup", [engines.TRITON_BFLOAT16, engines.TRITON_FLOAT8], ids=str)
def test_the_comparison_with_transformers_can_fail(bed, setup):
    engine = bed(setup)
    with engine.planted("block_table_ignored", "model.layers.0.self_attn.attn"):
        choices = engine.generate([engine.prompt(30)], 2)
    assert logprob_error(engine.model, choices) > tolerance(setup)
