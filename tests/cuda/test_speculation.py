"""Shadow mode under n-gram speculation, on vLLM's GPU runner."""

import dataclasses
import json
import re

import numpy as np
import pytest

from tests.cuda import expect
from tests.cuda.engines import TRITON, Setup, start, thorough
from tests.support.traces import toy_json

DRAFTS = 3
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": DRAFTS,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
_FLAGS = ("--no-toy-shadow-model", "--speculative-config", json.dumps(NGRAM))
ASYNC = Setup("gemma2", TRITON, "bfloat16", blocks=32, flags=_FLAGS)
SYNC = dataclasses.replace(ASYNC, flags=(*_FLAGS, "--no-async-scheduling"))
SAMPLED_IN_GRAPHS = dataclasses.replace(ASYNC, graphs=True, budget=0.5)
LAYER = "model.layers.1.self_attn.attn"  # It has a window of 24.
# With so few tokens, every step finds drafts, and some are right.
ALPHABET = [30, 31]


@pytest.fixture(params=[ASYNC, thorough(SYNC)], ids=["async", "sync"])
def engine(request, bed):
    return bed(request.param)


def generate(engine, lengths, tokens, seed):
    random = np.random.default_rng(seed)
    prompts = [random.choice(ALPHABET, length).tolist() for length in lengths]
    sampling = {"temperature": 2.0, "seed": seed, "allowed_token_ids": ALPHABET}
    engine.server.complete(prompts, max_tokens=tokens, **sampling)


def drafts(engine, kind):
    metrics = engine.server.http.get("/metrics").text
    return float(re.search(rf"^vllm:spec_decode_num_{kind}_tokens_total\S* (.*)", metrics, re.M)[1])


def test_every_draft_is_checked_against_the_accepted_tokens(engine):
    with engine.watch() as run:
        generate(engine, (9, 21), tokens=14, seed=0)
    assert 0 < drafts(engine, "accepted") < drafts(engine, "draft")
    assert any(piece.overlapped for piece in run.pieces) == (engine.setup == ASYNC)
    expect.assert_sound(engine, run)
    assert {record.history for record in run.attention} == {"own"}
    decodes = [record for record in run.attention if record.phase == "decode"]
    heads = engine.call("describe")["layers"][LAYER]["heads"]
    assert max(record.finding.rows for record in decodes) == (1 + DRAFTS) * heads
    assert len(decodes) == len(run.attention) - 2 * 2  # One prefill of each request in each layer.


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("scale", "scale"),
        ("window_off_by_one", "window_off_by_one"),
        ("lost_write", "kv_history"),
        ("tests.cuda.draft_faults:drafts_see_each_other", "causal_dropped"),
        ("tests.cuda.draft_faults:rejected_drafts_stay", "kv_history"),
    ],
)
def test_a_planted_fault_is_named_in_the_rows_of_drafts(engine, fault, cause):
    with engine.planted(fault, LAYER), engine.watch() as run:
        generate(engine, (26,), tokens=8, seed=len(fault))
    assert run.errors == 0
    assert set(expect.bugs(run)) == {LAYER}
    in_decode = [record.finding for record in run.attention if record.phase == "decode"]
    assert cause in {finding.causes[0] for finding in in_decode if finding.verdict == "bug"}


@pytest.mark.thorough
def test_sampled_checks_from_inside_graphs_raise_no_alarm(model_of, tmp_path):
    with start(model_of("gemma2"), SAMPLED_IN_GRAPHS, tmp_path) as engine, engine.watch() as run:
        for seed in range(2):
            generate(engine, (9, 21, 14), tokens=30, seed=seed)
    assert run.errors == 0
    assert not expect.bugs(run)
    assert sum(record.phase == "decode" for record in run.attention) >= 10


@pytest.mark.thorough
def test_a_draft_model_is_listed_and_its_target_checked(model_of, tmp_path):
    drafting = {
        "method": "draft_model",
        "model": str(model_of("llama")),
        "num_speculative_tokens": 2,
    }
    flags = ("--no-toy-shadow-model", "--speculative-config", json.dumps(drafting))
    setup = Setup("mistral", TRITON, "bfloat16", blocks=32, flags=flags)
    with start(model_of("mistral"), setup, tmp_path) as engine:
        with engine.watch() as run:
            generate(engine, (9, 12), tokens=8, seed=0)
        expect.assert_sound(engine, run)
    _, report = toy_json("report", engine.trace)
    assert [layer["checks"] > 0 for layer in report["layers"]].count(False) == 2
    assert "draft model" in json.dumps(report)
