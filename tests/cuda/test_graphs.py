"""Shadow mode inside full CUDA graphs, whose replay runs none of the model's Python."""

import contextlib
from dataclasses import replace

import pytest

from tests.beds.whole_model import assert_every_part_sound_by_path
from tests.cuda import engines
from tests.cuda.engines import BLOCK_SIZE, thorough
from tests.cuda.expect import assert_all_checked, assert_like_transformers, assert_sound
from tests.support.inputs import random_tokens
from tests.support.traces import blamed
from vllm_toy.settings import DEFAULT_BUDGET

LAYER = "model.layers.0.self_attn.attn"
# Three requests are padded to a graph for four.
EVERYTHING = replace(engines.TRITON_BFLOAT16, graphs=True, flags=("--max-num-seqs", "4"))
SAMPLED = replace(
    EVERYTHING, budget=DEFAULT_BUDGET, flags=(*EVERYTHING.flags, "--toy-shadow-model")
)
STOCK = replace(EVERYTHING, budget=None)
_PREFILL_TOO = ("--compilation-config", '{"cudagraph_mode": "FULL"}')


def bugs(run, phase):
    records = [record for record in run.attention if record.phase == phase]
    return blamed(record for record in records if record.finding.verdict == "bug")


@contextlib.contextmanager
def replaying(engine, steps):
    before = int(engine.call("replays"))
    yield
    assert int(engine.call("replays")) - before >= steps


@pytest.mark.parametrize(
    "setup",
    [
        EVERYTHING,
        thorough(replace(EVERYTHING, flags=(*EVERYTHING.flags, *_PREFILL_TOO))),
        thorough(replace(EVERYTHING, cache_dtype="fp8")),
    ],
    ids=["decode", "prefill too", "float8"],
)
def test_every_row_of_a_padded_and_overlapped_batch_is_checked(bed, setup):
    engine = bed(setup)
    with engine.watch() as run, replaying(engine, 3):
        choices = engine.generate([engine.prompt(length) for length in (3, 9, 14)], 5)
    steps = [piece.step for piece in run.pieces if piece.length == 1]
    assert max(map(steps.count, steps)) == 3
    assert any(piece.overlapped for piece in run.pieces if piece.length == 1)
    assert_like_transformers(engine, choices)
    assert_sound(engine, run)
    assert {record.history for record in run.attention} == {"own"}
    assert "sets cudagraph_mode" not in engine.server.log
    assert "without Triton" not in engine.server.log


def test_a_replay_can_begin_a_history_from_the_cache(bed):
    engine = bed(EVERYTHING)
    prefix = engine.prompt(BLOCK_SIZE)
    engine.generate([prefix + engine.prompt(1)], 1)
    with engine.watch() as run, replaying(engine, 2):
        engine.generate([prefix + engine.prompt(1)], 3)
    assert_sound(engine, run)
    assert {record.history for record in run.attention} == {"cache"}


def test_a_replay_skips_a_fault_that_is_planted_in_python(bed):
    engine = bed(EVERYTHING)
    with engine.planted("scale", LAYER), engine.watch() as run:
        engine.generate([engine.prompt(20)], 3)
    assert_all_checked(engine, run)
    assert (bugs(run, "prefill"), bugs(run, "decode")) == ({LAYER: {"scale"}}, {})


@pytest.mark.parametrize(
    ("fault", "cause"), [("scale", "scale"), ("stale_block_table", "kv_history")]
)
def test_a_fault_that_is_only_in_the_graph_is_named(bed, fault, cause):
    engine = bed(EVERYTHING)
    with engine.planted(f"tests.cuda.graph_faults:{fault}", LAYER), engine.watch() as run:
        engine.generate([engine.prompt(12)], 3)
    assert_all_checked(engine, run)
    assert (bugs(run, "prefill"), bugs(run, "decode")) == ({}, {LAYER: {cause}})


def test_the_default_budget_finds_it_after_every_layers_first_check(bed):
    engine = bed(SAMPLED)
    with engine.watch() as sound:
        engine.generate([engine.prompt(12), engine.prompt(5)], 4)
    decodes = [record for record in sound.attention if record.phase == "decode"]
    assert len({record.layer for record in decodes}) == 2
    assert (blamed(sound.attention), sound.errors, sound.skipped) == ({}, 0, {})
    assert_every_part_sound_by_path(engine.trace, engine.call("vllm_toy_status"))
    with engine.planted("tests.cuda.graph_faults:scale", LAYER):
        for _ in range(20):
            with engine.watch() as run:
                engine.generate([engine.prompt(12)], 10)
            if bugs(run, "decode"):
                break
    assert (bugs(run, "prefill"), bugs(run, "decode")) == ({}, {LAYER: {"scale"}})


@pytest.mark.thorough
def test_tokens_and_logprobs_are_those_of_an_engine_without_shadow_mode(bed):
    def answer(setup):
        engine = bed(setup)
        with replaying(engine, 5):
            (choice,) = engine.generate([random_tokens(20, 1000)], 6)
        return choice["token_ids"], choice["logprobs"]

    assert answer(EVERYTHING) == answer(SAMPLED) == answer(STOCK)


@pytest.mark.thorough
def test_vllms_older_runner(model_of, tmp_path):
    model = model_of(EVERYTHING.family)
    with engines.start(model, EVERYTHING, tmp_path, VLLM_USE_V2_MODEL_RUNNER="0") as engine:
        assert "gpu_model_runner" in engine.call("describe")["runner"]
        with engine.watch() as run, replaying(engine, 3):
            engine.generate([engine.prompt(length) for length in (3, 9, 14)], 5)
        assert_sound(engine, run)
