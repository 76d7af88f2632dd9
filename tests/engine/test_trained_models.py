"""The host platform and the decoder's shadow, on trained models."""

import pytest
import torch

from tests.engine.compare import assert_greedy_like_transformers, counter, greedy, reference_logits
from tests.support.checkpoints import GPT2, SMOLLM
from tests.support.in_process import in_process
from tests.support.inputs import PROMPTS, random_tokens
from tests.support.traces import blamed, new_records, toy_json


@pytest.fixture(scope="module", params=[pytest.param(SMOLLM, marks=pytest.mark.thorough), GPT2])
def engine(request, tmp_path_factory):
    """Small steps force chunked prefill, and a small cache forces preemption."""
    trace = tmp_path_factory.mktemp("trace")
    options = {
        "max_num_batched_tokens": 32,
        "max_model_len": 128,
        "block_size": 16,
        "num_gpu_blocks_override": 11,
    }
    toy = {"replace": False, "shadow": trace, "shadow_budget": "all"}
    with in_process(request.param, toy, disable_log_stats=False, **options) as llm:
        yield llm, request.param, trace


def sample(llm, prompt=PROMPTS[0], **params):
    from vllm import SamplingParams

    return llm.generate(prompt, SamplingParams(**{"max_tokens": 6, "temperature": 0} | params))[0]


def test_batched_and_chunked_generation_equals_transformers(engine):
    llm, model, trace = engine
    with new_records(trace) as records:
        outputs = llm.generate(list(PROMPTS), greedy(8, prompt_logprobs=2))
    assert max(len(output.prompt_token_ids) for output in outputs) > 32
    assert_greedy_like_transformers(model, outputs)
    assert not blamed(records)
    assert {
        (record.phase, record.history) for record in records if record.stage == "attention"
    } == {("prefill", "own"), ("decode", "own")}


def test_a_cached_prefix_is_read_from_the_cache_and_marked(engine):
    llm, model, trace = engine
    prefix = random_tokens(40, seed=1)
    llm.generate({"prompt_token_ids": prefix}, greedy(1))
    with new_records(trace) as records:
        outputs = llm.generate({"prompt_token_ids": [*prefix, 100, 101]}, greedy(3))
    assert outputs[0].num_cached_tokens == 32
    assert_greedy_like_transformers(model, outputs)
    assert not blamed(records)
    assert {record.history for record in records if record.stage == "attention"} == {"cache"}


def test_preempted_requests_resume_and_leave_nothing_behind(engine):
    llm, model, trace = engine
    before = counter(llm, "vllm:num_preemptions")
    with new_records(trace) as records:
        outputs = llm.generate(
            [{"prompt_token_ids": random_tokens(44, seed)} for seed in (2, 3, 4)], greedy(12)
        )
    assert counter(llm, "vllm:num_preemptions") > before
    assert_greedy_like_transformers(model, outputs)
    assert records
    assert not blamed(records)
    llm.llm_engine.step()  # The worker hears of the last request's end in the next step.
    assert llm.collective_rpc("shadow_holdings") == [{"requests": 0, "histories": 0}]


def test_a_seed_fixes_a_sample_whatever_else_is_in_the_batch(engine):
    from vllm import SamplingParams

    llm = engine[0]
    params = [SamplingParams(temperature=1.5, seed=seed, max_tokens=6) for seed in (7, 8)]
    together = [output.outputs[0].token_ids for output in llm.generate([PROMPTS[0]] * 2, params)]
    assert together[0] != together[1]
    assert llm.generate(PROMPTS[0], params[1])[0].outputs[0].token_ids == together[1]


def test_penalties_follow_their_definitions(engine):
    llm, model, _ = engine
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    prompt = "la la la la la la la la la la"
    output = sample(llm, prompt, ignore_eos=True, **penalties)
    tokens, start = list(output.outputs[0].token_ids), len(output.prompt_token_ids) - 1
    for step, logits in enumerate(reference_logits(model, output)[start:]):
        seen = torch.tensor([*output.prompt_token_ids, *tokens[:step]]).unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        counts = torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=len(logits))
        assert (logits - 0.7 * counts - 0.4 * (counts > 0)).argmax() == tokens[step]
    assert tokens != list(sample(llm, prompt, ignore_eos=True).outputs[0].token_ids)


def test_the_report_covers_every_layer_head_and_phase(engine):
    llm, model, trace = engine
    sample(llm)
    code, report = toy_json("report", trace)
    assert (code, report["verdict"], report["errors"]) == (0, "rounding", 0)
    assert len(report["layers"]) == {SMOLLM: 30, GPT2: 12}[model]
    for layer in report["layers"]:
        assert (layer["kind"], layer["health"], layer["heads_checked"]) == (
            "decoder",
            [],
            layer["heads"],
        )
        assert layer["phases"].keys() == {"prefill", "decode"}
        # On vLLM 0.35, SmolLM2 runs on the Transformers back end.
        assert (layer["checks_by_op"].get("rope", 0) > 0, layer["notes"]) == (model == SMOLLM, [])
