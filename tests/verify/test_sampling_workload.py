"""The sampler's requests, for engines with different limits."""

import json
import random

import pytest

from vllm_toy.oracle.sampler.records import SETTINGS
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import Source
from vllm_toy.verification.exchange import Answer, Limits
from vllm_toy.verification.sampler import never_alike
from vllm_toy.verification.workload.builder import WorkloadBuilder
from vllm_toy.verification.workload.sampling import sampling_steps


@pytest.fixture
def plan(checkpoint):
    def make(max_model_len=128, is_quick=False, **limits):
        source = Checkpoint(Source(str(checkpoint("llama"))))
        builder = WorkloadBuilder(source, Limits(max_model_len, **limits), is_quick)
        steps = list(sampling_steps(builder))
        requests = [x for step in steps if isinstance(step, list) for x in step]
        return requests, {step.what for step in steps if not isinstance(step, list)}

    return make


def settings_of(requests):
    return {name for request in requests for name in request.sampling}


def test_every_setting_is_sent_as_json_under_a_name_of_its_own(plan):
    requests, left_out = plan(why_grammars_wait=None)
    assert not left_out
    assert settings_of(requests) >= {*SETTINGS, "structured_outputs", "n"} - {"grammar"}
    assert all(json.loads(json.dumps(x.sampling)) == x.sampling for x in requests)
    assert len({x.name for x in requests}) == len(requests)


def test_what_an_engine_cannot_take_is_listed_and_not_sent(plan):
    unusable = dict.fromkeys(("min_p", "logit_bias", "allowed_token_ids"), "it dies")
    requests, left_out = plan(num_drafts=3, unusable_settings=unusable)
    assert left_out == {f"the sampler's {name}" for name in (*unusable, "grammars")}
    assert not settings_of(requests) & {*unusable, "structured_outputs"}
    assert {"bad_words", "min_tokens"} <= settings_of(requests)


@pytest.mark.parametrize("length", [4, 9, 16])
def test_requests_fit_a_short_context(plan, length):
    requests, _ = plan(length, num_drafts=2)
    assert requests
    for request in requests:
        assert len(request.prompt) + request.max_tokens <= length
        assert request.sampling.get("min_tokens", 0) <= request.max_tokens


def test_a_server_in_production_gets_few_and_quick_gets_none(plan):
    requests, left_out = plan(is_gentle=True)
    assert (sum(x.max_tokens for x in requests), len(left_out)) == (128, 1)
    assert plan(is_quick=True) == ([], {"the sampler's settings"})


@pytest.mark.parametrize("faulty", [(), (True,), (False,), (True, False)])
def test_n_answers_that_are_drawn_without_replacement_fail(plan, faulty):
    """`faulty` says whether that happens to the requests with a seed, or to those without."""
    requests = [x for x in plan()[0] if x.sampling.keys() >= {"n", "allowed_token_ids"}]
    generator = random.Random(0)

    def answer(request):
        draw = generator.sample if ("seed" in request.sampling) in faulty else generator.choices
        first, *others = draw(request.sampling["allowed_token_ids"], k=request.sampling["n"])
        return Answer(request, request.prompt, (first,), {}, siblings=tuple((x,) for x in others))

    for _ in range(100):
        failed = {"seed" in x.request.sampling for x, _ in never_alike(map(answer, requests))}
        assert failed == set(faulty)
