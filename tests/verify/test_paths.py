"""The default workload reaches faults that lie on one path through the engine."""

import pytest

import vllm_toy
from tests.verify import path_faults
from tests.verify.engines import assert_all_is_rounding, engine
from tests.verify.path_faults import only
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload import plan

pytestmark = pytest.mark.engine
ROOMY = {"max_model_len": 4096, "max_num_seqs": 100, "max_num_batched_tokens": 6000}
ROOMY |= {"hf_overrides": {"max_position_embeddings": 4096}}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with engine(checkpoint("qwen3"), **ROOMY) as started:
        yield started


def gaps_of(found):
    return {str(gap.what) for gap in found.unchecked}


def test_a_sound_engine_takes_every_path_and_passes(llm):
    found = vllm_toy.verify(llm)
    assert_all_is_rounding(found)
    taken = {trait for request in found.requests for trait in request.traits}
    paths = {Trait.WIDE_BATCH, Trait.CHUNKING, Trait.PREEMPTION, Trait.CACHED_PREFIX}
    paths |= {Trait.LOOK_ALIKE, Trait.SPECIAL_TOKENS}
    assert paths <= taken - gaps_of(found)
    assert {request.prompt_length for request in found.requests} >= set(range(1, 9))
    assert (found.reach.widest_batch, found.reach.longest_request > 2048) == (100, True)
    assert not llm.llm_engine.has_unfinished_requests()
    assert not llm.llm_engine.is_sleeping()


@pytest.mark.parametrize(
    ("fault", "steps"),
    [
        ("past 1,000 tokens", plan.scheduling_steps),
        ("past the 70th of a batch", plan.scheduling_steps),
        ("once resumed", plan.scheduling_steps),
        ("a second chunk", plan.scheduling_steps),
        ("new beside a second chunk", plan.scheduling_steps),
        ("a prompt of 5 tokens", plan.length_steps),
        ("two tokens after a hit", plan.cache_steps),
    ],
)
def test_a_fault_on_one_path_is_named(llm, monkeypatch, fault, steps):
    only(monkeypatch, steps)
    with path_faults.zeroed_attention(llm, path_faults.STRIKES[fault]):
        found = vllm_toy.verify(llm)
    assert found.first.name == path_faults.ATTENTION, str(found)


def test_the_special_tokens_are_looked_up(llm, monkeypatch):
    only(monkeypatch, plan.length_steps)
    with path_faults.zeroed_embeddings(llm, [llm.get_tokenizer().eos_token_id]):
        found = vllm_toy.verify(llm)
    assert (found.first.name, found.first.requests) == ("model.embed_tokens", ("special tokens",))


@pytest.mark.parametrize("forgotten", ["parent", "last token"])
def test_a_look_alike_that_hits_blames_the_cache(llm, monkeypatch, forgotten):
    only(monkeypatch, plan.cache_steps)
    with path_faults.hashed_without(forgotten):
        found = vllm_toy.verify(llm)
    assert (found.first.name, found.first.finding.causes) == ("prefix_cache", ("false_hit",))
