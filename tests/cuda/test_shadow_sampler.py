"""Shadow mode's check of the sampler under n-gram speculation, on vLLM's GPU runner."""

from unittest import mock

import pytest

from tests.cuda.engines import thorough
from tests.cuda.test_speculation import ALPHABET, ASYNC, SYNC, drafts

PROMPTS = [ALPHABET * 4, ALPHABET[:1] * 5 + ALPHABET * 3]
PENALISED = {"allowed_token_ids": ALPHABET, "frequency_penalty": 2}
TOKENS = 10


@pytest.fixture(params=[ASYNC, thorough(SYNC)], ids=["async", "sync"])
def engine(request, bed):
    return bed(request.param)


def drafts_always_pass(_):
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    sound = RejectionSampler.__call__

    def call(self, logits, batch, *args):
        following = batch.input_ids[batch.logits_indices].roll(-1).long().clamp(min=0)
        return sound(self, logits.scatter(1, following[:, None], 1000), batch, *args)

    return mock.patch.object(RejectionSampler, "__call__", call)


def judged(engine, **sampling):
    """The tokens that the sampler was judged on, and those of them that failed."""
    before = engine.call("vllm_toy_status")
    engine.server.complete(PROMPTS, max_tokens=TOKENS, **sampling)
    engine.call("vllm_toy_flush")
    after = engine.call("vllm_toy_status")
    assert (after["errors"], after["sampler_skipped"]) == (before["errors"], {})
    failures = [sum(status["sampler_causes"].values()) for status in (before, after)]
    return after["sampler_tokens"] - before["sampler_tokens"], failures[1] - failures[0]


@pytest.mark.parametrize(
    "sampling",
    [
        PENALISED,
        thorough({"structured_outputs": {"regex": "(a[bc]){40}"}}),
        thorough(PENALISED | {"temperature": 2, "top_p": 0.9}),
    ],
    ids=["penalties", "grammar", "random"],
)
def test_accepted_recovered_and_bonus_tokens_are_sound(engine, sampling):
    before = drafts(engine, "accepted"), drafts(engine, "draft")
    tokens, failures = judged(engine, **sampling)
    assert 0 < drafts(engine, "accepted") - before[0] < drafts(engine, "draft") - before[1]
    assert (tokens >= len(PROMPTS) * TOKENS, failures) == (True, 0)


@pytest.mark.thorough
def test_drafts_that_are_accepted_against_the_penalties_are_caught(engine):
    with engine.planted(f"{__name__}:drafts_always_pass", "model"):
        assert judged(engine, **PENALISED)[1] > 0
