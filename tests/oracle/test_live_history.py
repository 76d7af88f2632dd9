"""The rule by which the latest tokens prove a fault, on made-up errors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.oracle.modules.live.history import ErrorHistory
from vllm_toy.oracle.modules.live.judging import _rests_on_few_tokens
from vllm_toy.oracle.modules.row_errors import RowErrors
from vllm_toy.reference.noise import BFLOAT16, Roundings

NOISE = 2 * BFLOAT16


def history_of(rounding, has_float8=False):
    return ErrorHistory(Roundings(rounding, rounding, torch.float8_e4m3fn if has_float8 else None))


def weigh(history, token_ids, ratio, gain=0.0, is_decode=True, left=None, gain_noise=0.0):
    """One point. `gain` is in roundings, and `left` is the ratio under another routing."""
    zeros = torch.zeros(len(token_ids), 1)
    first = torch.zeros(len(token_ids), dtype=torch.long)
    errors = RowErrors(
        error=zeros + ratio * NOISE,
        unexplained=zeros + (ratio if left is None else left) * NOISE,
        reach=zeros,
        noise=zeros + NOISE,
        size=zeros + 1,
        gain=(gain + 0.1 * torch.randn(zeros.shape)) * BFLOAT16,
        gain_noise=zeros + gain_noise * BFLOAT16,
        gain_floor=zeros,
        max_abs_error=zeros,
        is_tied=torch.full(zeros.shape, left is not None),
        request=first,
        position=torch.arange(len(token_ids)),
        is_decode=torch.full(first.shape, is_decode),
        rank=first,
    )
    history.learn_noise(errors)
    return history.judge(errors, token_ids)[1]


def passes_until_wrong(history, limit, **errors):
    for number in range(limit):
        if weigh(history, list(range(4 * number, 4 * number + 4)), **errors).wrong.any():
            return number + 1
    return None


@settings(max_examples=6)
@given(st.floats(-2.5, 2.5), st.floats(0.2, 1.6))
def test_a_bias_of_rounding_never_becomes_a_bug(gain, ratio):
    assert passes_until_wrong(history_of(BFLOAT16), 100, ratio=ratio, gain=gain) is None


def test_a_small_error_shows_only_over_many_tokens():
    assert passes_until_wrong(history_of(BFLOAT16), 20, ratio=2.0) == 8
    assert passes_until_wrong(history_of(BFLOAT16), 20, ratio=3.0) == 2
    assert passes_until_wrong(history_of(BFLOAT16), 20, ratio=9.0) == 1


@pytest.mark.parametrize(
    ("tokens", "ratio", "doubtful"), [(1, 9.0, True), (3, 9.0, False), (1, 1.0, False)]
)
def test_one_or_two_wrong_tokens_call_for_a_surer_noise(tokens, ratio, doubtful):
    assert _rests_on_few_tokens(weigh(history_of(BFLOAT16), list(range(tokens)), ratio)) == doubtful


def test_a_gain_shows_under_the_noise():
    assert passes_until_wrong(history_of(BFLOAT16), 20, ratio=1.0, gain=5.0) == 2


def test_a_token_that_repeats_counts_once():
    history = history_of(BFLOAT16)
    assert not any(weigh(history, [7] * 8, ratio=3.0, gain=5.0).wrong.any() for _ in range(20))


def one_token_in_contexts(count, ratio, **errors):
    """Whether the last is wrong. The errors differ a little from one context to the next."""
    history = history_of(BFLOAT16)
    for number in range(count):
        suspects = weigh(history, [7], ratio=ratio * (1 + 0.01 * number), **errors)
    return bool(suspects.wrong.any())


@pytest.mark.parametrize(
    ("errors", "is_wrong"),
    [
        ({"ratio": 6.0}, True),
        ({"ratio": 3.5, "gain": 7.0}, True),
        ({"ratio": 3.5}, False),  # One token's own bias can be so large.
        ({"ratio": 3.5, "gain": 7.0, "gain_noise": 2.0}, False),
        ({"ratio": 6.0, "gain": 12.0, "left": 1.0}, False),
    ],
)
def test_a_model_that_repeats_one_token_still_shows_a_clear_error(errors, is_wrong):
    assert not one_token_in_contexts(7, **errors)
    assert one_token_in_contexts(8, **errors) == is_wrong


def test_a_request_that_is_sent_again_adds_no_evidence():
    history = history_of(BFLOAT16)
    assert not any(weigh(history, [7] * 8, ratio=6.0, gain=12.0).wrong.any() for _ in range(20))


def test_sound_prefill_does_not_hide_a_fault_in_decode():
    history = history_of(BFLOAT16)
    weigh(history, list(range(7)), ratio=3.0)
    weigh(history, list(range(100, 164)), ratio=1.0, is_decode=False)
    assert weigh(history, [7], ratio=3.0).wrong.all()


def test_a_fault_that_has_gone_is_not_laid_on_new_tokens():
    history = history_of(BFLOAT16)
    assert weigh(history, list(range(64)), ratio=3.0, gain=5.0).wrong.all()
    assert not weigh(history, [64], ratio=1.0).wrong.any()


def test_a_tie_in_a_router_excuses_only_what_another_routing_explains():
    assert weigh(history_of(BFLOAT16), [0], ratio=50.0, left=1.0).excused.all()
    assert weigh(history_of(BFLOAT16), [0], ratio=50.0, left=20.0).wrong.all()


def test_float8_weights_may_give_a_gain_under_their_noise():
    def passes(has_float8, gain):
        return passes_until_wrong(history_of(BFLOAT16 / 4, has_float8), 20, ratio=1.0, gain=gain)

    assert [passes(False, 1.6), passes(True, 1.6), passes(True, 3.0)] == [2, None, 2]
