import pytest
import torch

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from vllm_toy import assert_attention_close, check_attention

CAUSAL = {"is_causal": True}
TRIANGLE = torch.ones(16, 16).tril()
LEFT_PADS = torch.arange(16) >= 4
LONG = {"is_causal": True, "query_offset": 4096, "window": 4096}

# Cause, shape of the inputs, what was intended, what was computed, words of the evidence.
FAULTS = [
    ("mask_dropped", {}, {"seq_lens": [6, 10]}, {}, "see each other"),
    ("mask_dropped", {}, {"attn_mask": torch.arange(16) < 12}, {}, "ignored"),
    ("mask_dropped", {}, CAUSAL | {"attn_mask": LEFT_PADS}, CAUSAL, "ignored"),
    ("mask_dropped", {}, {"attn_mask": TRIANGLE.bool() & LEFT_PADS}, CAUSAL, "causal part"),
    ("mask_dropped", {}, {"key_indices": torch.arange(48).view(16, 3) % 16}, {}, "key_indices"),
    (
        "mask_inverted",
        {},
        {"attn_mask": TRIANGLE.log()},
        {"attn_mask": TRIANGLE.log().bool()},
        "cast",
    ),
    (
        "mask_added_as_number",
        {},
        {"attn_mask": TRIANGLE.bool()},
        {"attn_mask": TRIANGLE},
        "1 and 0",
    ),
    ("causal_dropped", {}, CAUSAL, {}, "no causal mask"),
    ("causal_spurious", {}, {}, CAUSAL, "not asked for"),
    (
        "causal_misaligned",
        {"rows": 4, "keys": 16},
        CAUSAL | {"query_offset": 12},
        CAUSAL,
        "top-left",
    ),
    ("window_dropped", {}, CAUSAL | {"window": 4}, CAUSAL, "window of 4"),
    ("window_off_by_one", {}, CAUSAL | {"window": 4}, CAUSAL | {"window": 5}, "is 5, not 4"),
    ("window_off_by_one", {}, CAUSAL | {"window": 4}, CAUSAL | {"window": 3}, "is 3, not 4"),
    (
        "window_off_by_one",
        {},
        {"attn_mask": TRIANGLE.triu(-3).bool()},
        CAUSAL | {"window": 5},
        "is 5",
    ),
    ("window_off_by_one", {"rows": 1, "keys": 4097}, LONG, LONG | {"window": 4097}, "is 4097"),
    ("scale", {}, {"scale": 1 / 8}, {}, "default for head size 32"),
    ("scale", {"size": 104}, {}, {"scale": 128**-0.5}, "padded to 128"),
    ("scale", {}, {"scale": 0.2}, {"scale": 0.202}, "scale is 0.202"),
    ("softcap_dropped", {"gain": 4}, {"softcap": 50}, {}, "softcap of 50"),
    ("sinks_dropped", {}, {"sinks": torch.full((4,), 2.0)}, {}, "sinks"),
    ("alibi_dropped", {}, {"alibi_slopes": torch.full((4,), 0.1)}, {}, "ALiBi"),
    ("gqa_order", {"kv_heads": 2}, {}, {"kv_heads": [0, 1, 0, 1]}, "0, 1, 0, 1"),
    ("gqa_order", {"kv_heads": 2}, {}, {"kv_heads": [1, 1, 0, 0]}, "uses KV head"),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("cause", "shape", "intended", "computed", "words"), FAULTS)
def test_each_fault_is_named(cause, shape, intended, computed, words, dtype):
    tensors = qkv(dtype, **shape)
    assert (
        check_attention(*tensors, kernels.tiled(*tensors, **intended), **intended).verdict
        == "rounding"
    )
    finding = check_attention(*tensors, kernels.tiled(*tensors, **computed), **intended)
    assert finding.verdict == "bug"
    assert cause in finding.causes[:2]
    assert words in str(finding)


def test_two_causes_with_one_output_are_both_listed():
    tensors = qkv()
    finding = check_attention(*tensors, kernels.tiled(*tensors), attn_mask=TRIANGLE.bool())
    assert set(finding.causes) == {"mask_dropped", "causal_dropped"}


def test_one_percent_of_scale_shows_through_rounded_logits():
    tensors = qkv(rows=128, gain=1.5)
    finding = check_attention(*tensors, kernels.eager(*tensors, scale=0.202), scale=0.2)
    assert (finding.verdict, finding.causes) == ("bug", ("scale",))


@pytest.mark.parametrize("rows", [slice(None), slice(12, None)])
def test_unwritten_output(rows):
    tensors = qkv()
    output = kernels.tiled(*tensors)
    output[:, :, rows] = 0
    assert check_attention(*tensors, output).causes == ("output_unwritten",)


def test_overflow_from_multiplying_before_scaling():
    q, _, v = qkv(torch.float16)
    q.fill_(64)
    finding = check_attention(q, q, v, kernels.eager(q, q, v))
    assert (finding.verdict, finding.causes) == ("bug", ("non_finite",))
    assert "overflow_risk" in finding.health
    assert "scale first" in str(finding)


def test_a_cache_that_differs_from_the_history():
    q, k, v = qkv(rows=1, keys=48)
    stale = v.clone()
    stale[:, :, 16:32] = v[:, :, :16]
    finding = check_attention(q, k, v, kernels.tiled(q, k, stale), cached_key=k, cached_value=stale)
    assert finding.causes == ("kv_history",)
    assert "16-31" in str(finding)


def test_an_unknown_fault_gets_its_pattern_described():
    tensors = qkv(rows=64)
    output = kernels.tiled(*tensors)
    output[0, 1:3, 40:] = output[0, 1:3, 40:].flip(-1)
    finding = check_attention(*tensors, output)
    assert (finding.verdict, finding.causes) == ("bug", ("unexplained",))
    assert "heads 1-2; every row from 40 on" in str(finding)


def test_features_that_change_nothing_are_not_exercised():
    tensors = qkv()
    finding = check_attention(
        *tensors, kernels.tiled(*tensors, **CAUSAL), softcap=50, window=16, **CAUSAL
    )
    assert (finding.verdict, finding.not_exercised) == ("rounding", ("window", "softcap"))
    assert "Not exercised" in str(finding)


def test_assert_attention_close():
    tensors = qkv()
    output = kernels.tiled(*tensors, window=5)
    assert_attention_close(*tensors, output, window=5)
    with pytest.raises(AssertionError, match=r"(?s)head \d, row \d+.*window is 5, not 4"):
        assert_attention_close(*tensors, output, window=4)
    with pytest.raises(AssertionError, match="unchecked"):
        assert_attention_close(*tensors, output, attn_mask=torch.zeros(16, dtype=torch.bool))
