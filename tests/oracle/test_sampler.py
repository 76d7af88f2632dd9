"""The sampler's oracle, against simulated samplers that share no code with it."""

import math
from dataclasses import replace

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.benchmarks import sampler as simulation
from scripts.benchmarks.sampler import FAULTS, SOUND, Sampler, simulate, until_failure, with_fault
from vllm_toy.oracle.causes import SAMPLER_CAUSES
from vllm_toy.oracle.sampler import bets
from vllm_toy.oracle.sampler.evidence import evidence_of, evidence_of_logprobs
from vllm_toy.oracle.sampler.records import Evidence, SamplerSettings
from vllm_toy.oracle.sampler.tally import Tally

VOCAB = 24
tokens = st.integers(0, VOCAB - 1)
any_settings = st.builds(
    SamplerSettings,
    temperature=st.sampled_from([0.05, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 2, 7, 100]),
    top_p=st.sampled_from([1.0, 0.01, 0.5, 0.9]),
    min_p=st.sampled_from([0.0, 0.05, 0.5, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.7]),
    frequency_penalty=st.sampled_from([0.0, -0.3, 2.0]),
    presence_penalty=st.sampled_from([0.0, 1.1]),
    logit_bias=st.dictionaries(tokens, st.sampled_from([-100.0, 0.3, 5.0]), max_size=3),
    bad_words_token_ids=st.lists(st.lists(tokens, min_size=1, max_size=2), max_size=2),
)


def judge(logits, asked, token, output=(), **more):
    logits = torch.as_tensor(logits)
    return evidence_of(logits, asked, token, request="a", prompt=(), output=output, **more)


def causes(evidence):
    return [cause for cause, _ in evidence.violations]


def random_logits(seed, spread):
    """In bfloat16, and so with ties."""
    generator = torch.Generator().manual_seed(seed)
    return (10 + spread * torch.randn(VOCAB, generator=generator)).bfloat16()


def assert_bets_are_fair(probabilities, evidence_on):
    """No token that can be drawn is a violation, and no e-value has a mean above 1."""
    means = {}
    for token in probabilities.nonzero().flatten().tolist():
        evidence = evidence_on(token)
        assert not evidence.violations
        assert msgspec.json.decode(msgspec.json.encode(evidence), type=Evidence) == evidence
        for name in bets.BETS:
            value = math.exp(evidence.log_e_values.get(name, 0))
            means[name] = means.get(name, 0) + float(probabilities[token]) * value
    assert max(means.values()) <= 1 + 1e-5


@settings(max_examples=60, deadline=None, derandomize=True)
@given(any_settings, st.lists(tokens, max_size=5), st.integers(0, 99), st.sampled_from([0.1, 3]))
def test_no_bet_gains_on_a_sampler_that_errs_within_the_allowance(asked, output, seed, spread):
    logits = random_logits(seed, spread)
    scores = Sampler().scores(logits, asked, output).double()
    right = scores.softmax(-1)
    rounded = right * (1 + bets.PROBABILITY_ERROR * (right < right.max()))
    drawn = (1 - bets.STRAY_SHARE) * rounded / rounded.sum()
    drawn[right.where(right > 0, 2).argmin()] += bets.STRAY_SHARE
    more = {"draft": int(logits.argmax()), "peers": [1, 2]}
    assert_bets_are_fair(drawn, lambda token: judge(logits, asked, token, output, **more))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(any_settings, st.lists(tokens, max_size=5), st.integers(0, 99), st.sampled_from([0.1, 3]))
def test_nor_does_one_gain_on_a_servers_top_logprobs(asked, output, seed, spread):
    logits = random_logits(seed, spread)
    logprobs = logits.float().log_softmax(-1).tolist()
    top = logits.topk(6).indices.tolist()

    def evidence_on(token):
        shown = {x: logprobs[x] for x in (*top, token)}
        return evidence_of_logprobs(shown, 6, VOCAB, asked, token, request="a", output=output)

    assert_bets_are_fair(Sampler().scores(logits, asked, output).double().softmax(-1), evidence_on)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(any_settings, st.lists(tokens, max_size=5), st.integers(0, 99))
def test_a_sampler_that_works_in_the_logits_dtype_draws_nothing_forbidden(asked, output, seed):
    logits = random_logits(seed, 2)
    kept = Sampler(dtype=torch.bfloat16).scores(logits, asked, output).isfinite()
    for token in kept.nonzero().flatten().tolist():
        assert not judge(logits, asked, token, output).violations


@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        (SamplerSettings(temperature=0), 1),
        (SamplerSettings(top_k=2), 3),
        (SamplerSettings(top_p=0.6), 3),
        (SamplerSettings(top_p=0.5), 1),
        (SamplerSettings(min_p=0.3), 3),
        (SamplerSettings(min_p=0.3, temperature=2), 4),
    ],
)
def test_a_cut_off_keeps_ties_and_nothing_below_them(asked, allowed):
    logits = [3.0, 2.0, 2.0, 1.0, -1.0]
    assert [not judge(logits, asked, x).violations for x in range(5)] == [
        x < allowed for x in range(5)
    ]


def test_a_grammar_masks_by_its_bits_and_prevails_over_min_tokens():
    logits = torch.zeros(40)
    asked = SamplerSettings(min_tokens=3, all_stop_token_ids=[33])
    two, only_the_stop = (torch.tensor(x, dtype=torch.int32) for x in ([-(2**31), 2], [0, 2]))
    allowed = [x for x in range(40) if not judge(logits, asked, x, grammar=two).violations]
    assert allowed == [31]
    assert not judge(logits, asked, 33, grammar=only_the_stop).violations


def test_a_token_is_traced_to_the_settings_of_its_neighbour():
    greedy = SamplerSettings(temperature=0)
    neighbours = [SamplerSettings(), replace(greedy, logit_bias={30: 50.0})]
    logits = -torch.arange(40.0)
    assert causes(judge(logits, greedy, 30, neighbours=neighbours)) == [
        "sampling",
        "other_settings",
    ]
    assert causes(judge(logits, greedy, 29, neighbours=neighbours)) == ["sampling"]


def test_logits_that_are_not_finite_are_the_models_fault():
    evidence = judge([0.0, math.nan], SamplerSettings(), 0)
    tally = Tally()
    tally.add(evidence)
    assert (tally.finding().verdict, sum(tally.skipped.values())) == ("unchecked", 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_within_2000_tokens_and_named(fault):
    batch, cause = FAULTS[fault]
    finding = until_failure(simulate(with_fault(fault), batch, seed=1), 2000).finding()
    assert (finding.verdict, finding.causes[0]) == ("bug", cause), str(finding)
    assert set(finding.causes) <= set(SAMPLER_CAUSES)
    if fault == "temperature 1.2":
        assert "1.2 times" in finding.evidence[0] or "1.3 times" in finding.evidence[0]


@pytest.mark.parametrize("name", SOUND)
def test_sound_samplers_keep_to_the_bound_at_a_loose_level(name):
    results = [simulation.peaks(simulate(*SOUND[name], seed), 160) for seed in range(5)]
    peaks = [peak for each, _ in results for peak in each]
    assert sum(peak >= math.log(5) for peak in peaks) <= len(peaks) / 5
    assert not any(tally.has_failed for _, tally in results)


def test_a_request_that_is_sent_again_with_its_seed_counts_once():
    unlucky = judge([4.0, 0.0], SamplerSettings(seed=3), 1)
    seeded, unseeded = Tally(), Tally()
    for number in range(50):
        seeded.add(replace(unlucky, request=str(number % 2)))
        unseeded.add(replace(unlucky, request=str(number), seed=None))
    assert (seeded.tested, seeded.has_failed, unseeded.has_failed) == (1, False, True)


def test_a_fault_that_begins_late_is_caught_as_soon():
    likely, unlikely = (judge([2.0, 0.0], SamplerSettings(), token) for token in (0, 1))
    tally = Tally()
    for number in range(8400):
        tally.add(unlikely if number % 42 < 5 else likely)  # The right share is 11.9%.
    assert not tally.has_failed
    for _ in range(60):
        tally.add(unlikely)
    assert tally.has_failed
