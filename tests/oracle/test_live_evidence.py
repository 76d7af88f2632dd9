"""The rule by which the latest tokens prove a fault, on made-up errors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.live.history import Evidence
from vllm_toy.oracle.modules.live.measuring import Measured
from vllm_toy.oracle.modules.live.sampled import Followed
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference.noise import BFLOAT16

NOISE = 2 * BFLOAT16


def weigh(evidence, token_ids, ratio, gain=0.0, is_decode=True, left=None):
    """One station. `gain` is in roundings, and `left` is the ratio under another routing."""
    shape = (len(token_ids), 1)
    tensors = {
        keys.TOKEN_IDS: torch.tensor(token_ids),
        keys.IS_DECODE: torch.full(shape[:1], is_decode),
    }
    measured = Measured(
        followed=Followed(),
        error=torch.full(shape, ratio * NOISE),
        gain=(gain + 0.1 * torch.randn(shape)) * BFLOAT16,
        noise=torch.full(shape, NOISE),
        is_tied=torch.full(shape, left is not None),
        unexplained=torch.full(shape, (ratio if left is None else left) * NOISE),
    )
    return evidence.weigh(Sample(tensors, [], {}), measured)


def passes_until_wrong(evidence, limit, **errors):
    for number in range(limit):
        if weigh(evidence, list(range(4 * number, 4 * number + 4)), **errors).wrong.any():
            return number + 1
    return None


@settings(max_examples=6)
@given(st.floats(-2.5, 2.5), st.floats(0.2, 1.6))
def test_a_bias_of_rounding_never_becomes_a_bug(gain, ratio):
    assert passes_until_wrong(Evidence(BFLOAT16), 100, ratio=ratio, gain=gain) is None


def test_a_small_error_shows_only_over_many_tokens():
    assert passes_until_wrong(Evidence(BFLOAT16), 20, ratio=2.0) == 8
    assert passes_until_wrong(Evidence(BFLOAT16), 20, ratio=3.0) == 2
    assert passes_until_wrong(Evidence(BFLOAT16), 20, ratio=9.0) == 1


@pytest.mark.parametrize(
    ("tokens", "ratio", "doubtful"), [(1, 9.0, True), (3, 9.0, False), (1, 1.0, False)]
)
def test_one_or_two_wrong_tokens_call_for_a_surer_noise(tokens, ratio, doubtful):
    assert weigh(Evidence(BFLOAT16), list(range(tokens)), ratio).rests_on_few_tokens == doubtful


def test_a_gain_shows_under_the_noise():
    assert passes_until_wrong(Evidence(BFLOAT16), 20, ratio=1.0, gain=5.0) == 2


def test_a_token_that_repeats_counts_once():
    evidence = Evidence(BFLOAT16)
    assert not any(weigh(evidence, [7] * 8, ratio=3.0, gain=5.0).wrong.any() for _ in range(20))


def test_sound_prefill_does_not_hide_a_fault_in_decode():
    evidence = Evidence(BFLOAT16)
    weigh(evidence, list(range(7)), ratio=3.0)
    weigh(evidence, list(range(100, 164)), ratio=1.0, is_decode=False)
    assert weigh(evidence, [7], ratio=3.0).wrong.all()


def test_a_fault_that_has_gone_is_not_laid_on_new_tokens():
    evidence = Evidence(BFLOAT16)
    assert weigh(evidence, list(range(64)), ratio=3.0, gain=5.0).wrong.all()
    assert not weigh(evidence, [64], ratio=1.0).wrong.any()


def test_a_tie_in_a_router_excuses_only_what_another_routing_explains():
    assert weigh(Evidence(BFLOAT16), [0], ratio=50.0, left=1.0).excused.all()
    assert weigh(Evidence(BFLOAT16), [0], ratio=50.0, left=20.0).wrong.all()


def test_float8_weights_may_give_a_gain_under_their_noise():
    def passes(has_float8, gain):
        return passes_until_wrong(Evidence(BFLOAT16 / 4, has_float8), 20, ratio=1.0, gain=gain)

    assert [passes(False, 1.6), passes(True, 1.6), passes(True, 3.0)] == [2, None, 2]
