"""The rule for two runs of one engine that disagree grossly."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.oracle.consistency import GrossRule, distance

ROWS = st.dictionaries(
    st.integers(0, 40), st.integers(-2000, 0).map(lambda x: x / 100), min_size=5, max_size=21
)
DENSE = GrossRule(sensitivity=0.05, has_experts=False)
EXPERTS = GrossRule(sensitivity=0.05, has_experts=True)


def run(pattern):
    return {position: 0.9 if mark == "X" else 0.02 for position, mark in enumerate(pattern)}


@given(ROWS, ROWS, st.floats(-50, 50), st.floats(0.5, 20))
def test_a_distance_is_bounded_and_ignores_offset_and_common_scale(first, second, offset, scale):
    found = distance(first, second)
    assert distance(first, first) in (0, None)
    if found is not None:
        assert 0 <= found <= 1 + 1e-9
        moved = {token: scale * x + offset for token, x in first.items()}
        scaled = {token: scale * x for token, x in second.items()}
        assert distance(scaled, moved) == pytest.approx(found, abs=1e-6)


def test_masked_tokens_and_a_prompts_unlikely_token_do_not_count():
    row = {token: -float(token) for token in range(6)}
    assert distance(row | {9: -80.0}, row | {9: -20.0}) == 0
    assert distance(row | {7: -math.inf}, row) == 0
    assert distance(row | {0: math.nan}, row) == math.inf
    assert distance(row, {token + 10: x for token, x in row.items()}) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rule", "patterns", "is_gross"),
    [
        (DENSE, ["..XX.XXX....."], True),
        (DENSE, ["XXXX"], True),
        (DENSE, ["X.X.X.X.X.X.X.X."], False),
        (DENSE, ["XXX"], False),
        (DENSE, ["XX"] * 4 + [".."], True),
        (DENSE, ["XX"] * 4 + [".."] * 9, False),
        (EXPERTS, ["..XXXXXXX.XXX"], False),
        (EXPERTS, ["..XXXXXXXX"], True),
    ],
)
def test_single_rows_are_never_gross(rule, patterns, is_gross):
    assert any(rule.gross([run(pattern) for pattern in patterns])) == is_gross


def test_a_chaotic_model_or_a_coarse_cache_widens_the_limit():
    limits = [GrossRule(0.05, False, cache).limit for cache in (None, "fp8_e5m2", "nvfp4")]
    assert limits == sorted(set(limits))
    assert not any(GrossRule(0.4, False).gross([dict.fromkeys(range(20), 0.5)]))
    assert (GrossRule(0.4, False).can_tell, GrossRule(0.7, False).can_tell) == (True, False)
