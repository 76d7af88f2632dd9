"""The part `sampler` in `verify`, on a host engine with faults planted in its sampler."""

from dataclasses import replace

import pytest

import vllm_toy
from scripts.benchmarks.sampler_engine import FAULTS, asked, judged, planted
from tests.support.checkpoints import SMOLLM
from tests.support.in_process import in_process
from vllm_toy.verification.sampler import judge_sampler
from vllm_toy.verification.workload.sampling import sampling_steps

pytestmark = pytest.mark.engine
OPTIONS = {"dtype": "bfloat16", "enforce_eager": True, "max_model_len": 128, "max_num_seqs": 64}
ROUTINE = ("1.2 only for 1.0", "no seed")


def assert_passes(judgement):
    (part,) = judgement.parts
    assert (part.name, part.verdict) == ("sampler", "rounding"), str(part.finding)
    assert part.finding.rows > 1900
    assert not [gap for gap in judgement.skipped if "sampler" in gap.what or gap.bars_a_pass]


class TestOneEngine:
    @pytest.fixture(scope="class")
    def llm(self, checkpoint):
        with in_process(checkpoint("llama"), **OPTIONS) as llm:
            yield llm

    @pytest.fixture(scope="class")
    def exchange(self, llm):
        with asked(llm) as exchange:
            yield exchange

    def test_a_sound_sampler_passes_with_the_power_to_fail(self, exchange):
        assert_passes(judge_sampler(exchange))

    @pytest.mark.parametrize(
        "fault",
        [x if x in ROUTINE else pytest.param(x, marks=pytest.mark.thorough) for x in FAULTS],
    )
    def test_a_planted_fault_is_named(self, llm, fault):
        with planted(llm, fault):
            (part,) = judged(llm).parts
        assert part.verdict == "bug"
        assert FAULTS[fault][1] in part.finding.causes, str(part.finding)
        assert part.requests

    @pytest.mark.thorough
    def test_the_top_logprobs_alone_show_a_fault_and_raise_no_alarm(self, llm):
        def with_logprobs(builder):
            for wave in sampling_steps(builder):
                yield [replace(x, sampling={**x.sampling, "logprobs": 20}) for x in wave]

        def finding():
            with asked(llm, with_logprobs) as exchange:
                return judge_sampler(replace(exchange, recorded=None)).parts[0].finding

        assert finding().verdict == "rounding"
        with planted(llm, "no top_p"):
            assert finding().causes[0] == "truncation"

    def test_a_greedy_token_that_is_not_the_likeliest_is_charged_to_the_sampler(self, llm):
        with planted(llm, "never greedy"):
            found = vllm_toy.verify(llm, [list(range(20, 30))])
        assert (found.first.name, found.first.finding.causes) == ("sampler", ("sampling",))

    @pytest.mark.parametrize(
        ("setting", "spoil", "cause"),
        [
            ("n", lambda x: {"siblings": (x.generated,)}, "shared_noise"),
            ("logprobs", lambda x: {"ranks": tuple(rank + 9 for rank in x.ranks)}, "logprobs"),
            (
                "logprobs",
                lambda x: {"logprobs": {p + 1: row for p, row in x.logprobs.items()}},
                "logprobs",
            ),
            ("stop_token_ids", lambda x: {"generated": x.generated * 2}, "stop"),
            ("stop_token_ids", lambda x: {"generated": x.generated[:-1]}, "stop"),
            ("structured_outputs", lambda x: {"generated": x.generated[1:]}, "token_mask"),
            (
                "top_k",
                lambda x: {
                    "request": replace(x.request, sampling={"temperature": 1, "min_p": 0.1})
                },
                "other_settings",
            ),
        ],
    )
    def test_an_answer_that_is_spoilt_after_the_worker_fails(self, exchange, setting, spoil, cause):
        answers = [
            replace(x, **spoil(x)) if setting in x.request.sampling else x for x in exchange.answers
        ]
        (part,) = judge_sampler(replace(exchange, answers=answers)).parts
        assert (part.verdict, cause in part.finding.causes) == ("bug", True), str(part.finding)


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": False, "logprobs_mode": "processed_logprobs", "max_num_seqs": 24},
        pytest.param({"logprobs_mode": "raw_logits"}, marks=pytest.mark.thorough),
        pytest.param({"logprobs_mode": "processed_logits"}, marks=pytest.mark.thorough),
        pytest.param({"async_scheduling": True}, marks=pytest.mark.thorough),
        pytest.param({"dtype": "float32", "max_logprobs": 0}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_other_sound_engines_pass(checkpoint, options):
    with in_process(checkpoint("llama"), **OPTIONS | options) as llm:
        assert_passes(judged(llm))


@pytest.mark.thorough
def test_a_trained_model_shows_a_temperature_that_is_a_fifth_too_high():
    with in_process(SMOLLM, **OPTIONS) as llm:
        assert_passes(judged(llm))
        with planted(llm, "1.2 only for 1.0"):
            assert judged(llm).parts[0].finding.causes[0] == "temperature"
