"""Packed and paged calls, with their kernels' own arguments."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle.paged import offsets, one_sequence, paged_call
from vllm_toy import assert_attention_close, check_attention, reference_attention
from vllm_toy.errors import InputError

sides = st.sampled_from([-1, 0, 3, 20])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 50)), min_size=1, max_size=4),
    st.sampled_from([1, 7, 16]),
    st.booleans(),
    st.tuples(sides, sides),
)
def test_paged_and_packed_references_are_those_of_each_sequence(lengths, block, causal, window):
    torch.manual_seed(0)
    query_lens, key_lens = zip(*lengths, strict=True)
    call = paged_call(query_lens, key_lens, torch.float32, block)
    spec = {"is_causal": causal, "window": window}
    expected = call.output(**spec).double()
    paged = reference_attention(*call.tensors, **call.spec, **spec)
    torch.testing.assert_close(paged, expected, atol=2e-5, rtol=0)

    key, value = (torch.cat(call.unpaged(x)) for x in (call.key, call.value))
    packing = {"cu_seqlens_q": call.cu_seqlens_q, "cu_seqlens_k": offsets(key_lens)}
    assert torch.equal(reference_attention(call.query, key, value, **packing, **spec), paged)

    finding = check_attention(*call.tensors, expected.float(), **call.spec, **spec)
    assert finding.verdict == ("rounding" if finding.rows else "unchecked")
    assert finding.rows + finding.rows_without_keys == 4 * sum(query_lens)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(3, 4, 32), (3, 1, 4, 32), (3, 4, 1, 32)])
def test_decode_needs_no_layout(shape):
    call = paged_call([1, 1, 1], [40, 7, 100])
    query = call.query.view(shape)
    output = call.output().view(shape)
    spec = {"block_table": call.block_table, "cache_seqlens": call.cache_seqlens, "is_causal": True}
    assert_attention_close(query, call.key, call.value, output, **spec, require_exercised=True)
    assert check_attention(query, call.key, call.value, output.flip(0), **spec).verdict == "bug"


def test_a_layout_that_the_shapes_do_not_tell_is_named():
    call = paged_call([2, 2], [40, 7])
    query, output = (x.view(2, 2, 4, 32) for x in (call.query, call.output(is_causal=True)))
    spec = {"block_table": call.block_table, "cache_seqlens": call.cache_seqlens, "is_causal": True}
    assert check_attention(query, call.key, call.value, output, **spec).verdict == "rounding"
    tensors = (query.transpose(1, 2), call.key, call.value, output.transpose(1, 2))
    assert "layout='BHLD'" in str(check_attention(*tensors, **spec))
    assert check_attention(*tensors, **spec, layout="BHLD").verdict == "rounding"


def test_a_padded_cache_without_a_table():
    query = torch.randn(2, 3, 4, 32)
    key, value = torch.randn(2, 2, 30, 2, 32)
    key[1, 11:] = torch.nan
    rows = zip(query, key, value, (30, 11), strict=True)
    output = torch.stack([one_sequence(q, k[:n], v[:n], is_causal=True) for q, k, v, n in rows])
    tensors = (query, key, value, output)
    assert check_attention(*tensors, cache_seqlens=[30, 11], is_causal=True).verdict == "rounding"
    finding = check_attention(*tensors, cache_seqlens=[30, 10], is_causal=True)
    assert (finding.verdict, finding.worst.batch) == ("bug", 1)


def test_a_wrong_block_is_named_with_its_sequence():
    call = paged_call([1, 6, 1], [40, 70, 33])
    table = call.block_table.clone()
    table[1, 2] = table[0, 1]
    output = replace(call, block_table=table).output(is_causal=True)
    finding = check_attention(*call.tensors, output, **call.spec, is_causal=True)
    assert finding.causes[0] in ("wrong_keys", "kv_history")
    assert 1 <= finding.worst.row < 7
    assert "sequence 1 of 3" in str(finding)
    assert f"block {int(table[0, 1])}" in str(finding)


def test_a_wrong_length_is_named_and_other_failures_are_listed():
    call = paged_call([1, 1, 1], [40, 9, 12], filler=1.0)
    output = replace(call, cache_seqlens=torch.tensor([40, 8, 11])).output()
    finding = check_attention(*call.tensors, output, **call.spec)
    worst = finding.worst.row
    assert finding.causes[0] == "wrong_keys"
    assert f"sequence {worst} of 3" in str(finding)
    assert f"not diagnosed: sequence {3 - worst}." in str(finding)


def test_a_bug_is_found_beside_a_sequence_that_is_further_off_but_only_coarse():
    call = paged_call([24, 1], [24, 40])
    call.key[call.block_table[0, :2]] += 100
    output = call.output()
    q, k, v = (x.transpose(0, 1) for x in (call.query[:24], *first_sequence(call)))
    weights = (q @ k.repeat_interleave(2, 0).mT * 32**-0.5).softmax(-1)
    output[:24] = (weights @ v.repeat_interleave(2, 0)).transpose(0, 1)
    coarse = check_attention(*call.tensors, output, **call.spec)
    assert coarse.verdict == "precision_loss"

    output[24] = output[24] + 0.3 * output[24].roll(1, -1)
    finding = check_attention(*call.tensors, output, **call.spec)
    assert (finding.verdict, finding.worst.row) == ("bug", 24)
    assert finding.budget_ratio < coarse.budget_ratio


def first_sequence(call):
    return call.unpaged(call.key)[0], call.unpaged(call.value)[0]


def test_blocks_that_left_the_window_may_be_freed():
    call = paged_call([2], [70])
    output = call.output(window=(19, 0))
    call.block_table[0, :3] = -1
    assert check_attention(*call.tensors, output, **call.spec, window=(19, 0)).verdict == "rounding"
    with pytest.raises(InputError, match=r"block_table\[0, 2\] is -1"):
        check_attention(*call.tensors, output, **call.spec, window=(21, 0))


def test_a_sequence_without_keys_is_counted_and_may_not_give_nan():
    call = paged_call([1, 1], [20, 0])
    output = call.output()
    finding = check_attention(*call.tensors, output, **call.spec)
    assert (finding.verdict, finding.rows, finding.rows_without_keys) == ("rounding", 4, 4)
    output[1] = torch.nan
    assert check_attention(*call.tensors, output, **call.spec).causes == ("non_finite",)


def test_samples_and_progress_span_the_sequences():
    call = paged_call([30, 1, 20], [30, 50, 64])
    output = call.output()
    output[31] = 0
    calls = []
    finding = check_attention(
        *call.tensors, output, **call.spec, max_rows=8, progress=lambda *x: calls.append(x)
    )
    assert (finding.verdict, finding.rows, finding.rows_not_sampled) == ("bug", 32, 4 * 43)
    assert calls[-1] == (32, 32)
    finding = check_attention(*call.tensors, output, **call.spec, rows=[3, 32])
    assert (finding.verdict, finding.rows) == ("rounding", 8)


def test_a_feature_is_exercised_if_any_sequence_reaches_it():
    call = paged_call([1, 1, 1], [9, 60, 12])
    for left, missing in ((20, ()), (80, ("window",))):
        output = call.output(window=(left, 0))
        finding = check_attention(*call.tensors, output, **call.spec, window=(left, 0))
        assert finding.not_exercised == missing


def test_slopes_scales_and_functions_go_by_sequence():
    call = paged_call([3, 2], [20, 9], torch.float32)
    slopes = torch.rand(2, 4)
    scales = torch.rand(2, 2) + 0.5
    spec = {"alibi_slopes": slopes, "k_scale": scales, "mask_mod": lambda b, h, q, k: k != b + q}
    whole = reference_attention(*call.tensors, **call.spec, **spec)
    second = reference_attention(
        call.query[3:],
        call.unpaged(call.key)[1] * scales[1, :, None],
        call.unpaged(call.value)[1],
        layout="NHD",
        query_offset=7,
        alibi_slopes=slopes[1],
        attn_mask=torch.arange(9) != 1 + torch.arange(2)[:, None],
    )
    torch.testing.assert_close(whole[3:], second)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cache_seqlens": None}, "block_table needs cache_seqlens"),
        ({"cu_seqlens_q": None}, "packed queries need cu_seqlens_q"),
        ({"cu_seqlens_q": [1, 5]}, "offsets, not lengths"),
        ({"cu_seqlens_q": [0, 1, 5]}, "ends at 5, but there are 6"),
        ({"cu_seqlens_k": [0, 40, 61]}, "not both"),
        ({"cache_seqlens": [40, 21, 3]}, "describes 3 sequences"),
        ({"cache_seqlens": [40, -1]}, "one length for each"),
        ({"cache_seqlens": [40, 99]}, "sequence 1 has 99 keys"),
        ({"cache_seqlens": [40, 33]}, r"block_table\[1, 2\] is -1"),
        ({"block_table": [0, 1]}, r"must be \[sequences, max_blocks\]"),
        ({"block_table": None}, "without block_table, key must hold 2 sequences"),
        ({"attn_mask": torch.ones(6, 6)}, "attn_mask cannot be combined with block_table"),
        ({"lse": torch.zeros(5)}, r"lse must be \[H, N\]"),
    ],
)
def test_bad_arguments_get_one_line(change, words):
    call = paged_call([1, 5], [40, 21])
    with pytest.raises(InputError, match=words) as error:
        check_attention(*call.tensors, call.query, **call.spec | change)
    assert "\n" not in str(error.value)
