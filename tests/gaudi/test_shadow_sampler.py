"""Shadow mode's check of the sampler, on unmodified vllm-gaudi."""

import json
import re

import pytest

from tests.gaudi import bed
from tests.support.inputs import random_tokens
from tests.support.traces import toy_json

pytestmark = pytest.mark.thorough
PENALTIES = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


def serve(running, lengths, **sampling):
    """Return the worker's counters after one request for each of `lengths`."""
    prompts = [random_tokens(length, length) for length in lengths]
    running.server.complete(prompts, **{"max_tokens": 8, "ignore_eos": True} | sampling)
    running.server.rpc("vllm_toy_flush")
    (status,) = running.server.rpc("vllm_toy_status")
    assert (status["errors"], status["sampler_skipped"]) == (0, {})
    return status


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])
def test_penalties_miss_tokens_only_under_async_scheduling(checkpoint, tmp_path, is_async):
    flags = ["--max-num-batched-tokens", 128]
    flags += [] if is_async else ["--no-async-scheduling"]
    with bed.shadowed(checkpoint("mistral"), tmp_path, *flags) as running:
        serve(running, (5, 150, 20))
        serve(running, (7, 9), temperature=0.8, top_k=3)
        status = serve(running, (6, 8), structured_outputs={"regex": "([a-c][0-3]){9}"})
        assert (status["sampler_tokens"], status["sampler_causes"]) == (7 * 8, {})
        serve(running, (11,), max_tokens=24, allowed_token_ids=list(range(30, 38)), **PENALTIES)
    code, report = toy_json("report", running.trace)
    assert (code, report["parts"][-1]["causes"][:1]) == ((1, ["penalty"]) if is_async else (0, []))


def test_greedy_drafts_are_found_among_the_padded_rows(checkpoint, tmp_path):
    flags = ["--speculative-config", json.dumps(NGRAM), "--no-async-scheduling"]
    with bed.shadowed(checkpoint("mistral"), tmp_path, *flags) as running:
        status = serve(running, (200, 9, 120), max_tokens=12)
        metrics = running.server.http.get("/metrics").text
    assert float(re.search(r"^vllm:spec_decode_num_drafts_total\S* (.*)", metrics, re.M)[1]) > 0
    assert (status["sampler_tokens"] >= 3 * 12, status["sampler_causes"]) == (True, {})
