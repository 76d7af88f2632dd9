"""A step that raises or is abandoned is counted, and blames nothing then or later."""

import pytest

from tests.engine.compare import greedy
from tests.engine.failed_steps import fail_next_step, raising, worker_of
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens
from tests.support.traces import blamed, new_records

LAYERS = [f"model.layers.{depth}.self_attn.attn" for depth in range(2)]
# By place: its owner, given the worker and the model, and the method that raises.
PLACES = {
    "before the inputs": lambda worker, model: (worker.model_runner, "prepare_inputs"),
    "before the decoder": lambda worker, model: (model.model.embed_tokens, "forward"),
    "in a kernel": lambda worker, model: (model.get_submodule(LAYERS[1]).impl, "forward"),
    "in a projection": lambda worker, model: (model.model.layers[0].self_attn.o_proj, "forward"),
    "in the sampler": lambda worker, model: (worker.model_runner, "sample"),
    "with nothing sampled": lambda worker, model: (worker, "sample_tokens"),
}


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace")
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all"}
    options = {"max_num_batched_tokens": 32, "max_model_len": 256, "async_scheduling": False}
    with in_process(checkpoint("mistral"), toy, **options) as llm:
        yield llm, trace


@pytest.mark.parametrize("place", PLACES)
def test_a_failed_step_blames_nothing(engine, place):
    llm, trace = engine
    worker = worker_of(llm)
    seed = list(PLACES).index(place)
    before = worker.vllm_toy_status()["skipped"]
    with new_records(trace) as records:
        # The step with the second of its four chunks fails, and the engine goes on with the third.
        llm.llm_engine.add_request("hit", {"prompt_token_ids": random_tokens(110, seed)}, greedy(2))
        llm.llm_engine.step()
        assert fail_next_step(llm, raising(*PLACES[place](worker, worker.get_model())))
        for _ in range(2):
            llm.llm_engine.step()
        llm.llm_engine.abort_request(["hit"])
    assert not blamed(records)

    with new_records(trace) as later:
        llm.generate({"prompt_token_ids": random_tokens(40, 100 + seed)}, greedy(2))
    assert {(record.layer, record.phase) for record in later} == {
        (layer, phase) for layer in LAYERS for phase in ("prefill", "decode")
    }
    assert not blamed(later)
    status = worker.vllm_toy_status()
    grown = {name for name, count in status["skipped"].items() if count > before.get(name, 0)}
    assert (grown, status["errors"]) == ({"step_failed"}, 0)
