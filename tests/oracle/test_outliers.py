"""The other rows and heads of a call bound what coarse rounding may excuse in one of them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.benchmarks.verdicts import held_out_kernels, kernels
from tests.oracle.calls import qkv
from tests.oracle.paged import paged_call
from vllm_toy import check_attention

DTYPES = [torch.bfloat16, torch.float16]


def enlarge(rows):
    """By eight roundoffs, which is 3% in bfloat16."""
    rows.copy_(rows.float() * (1 + 4 * torch.finfo(rows.dtype).eps))


def with_a_sink(query, key, value):
    """Key 0 takes most of the weight and has no value, as in trained decoders."""
    query[..., 0] = 4
    key[..., 0] = 0
    key[:, :, 0, 0] = 10
    value[:, :, 0] = 0
    return query, key, value


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "heads", "wrong_heads", "wrong_rows"),
    [
        (1, 8, 5, 0),
        (4, 2, 1, 2),
        (3, 4, slice(None), 1),
        (48, 1, 0, 30),
        (48, 2, 1, slice(7, 48, 14)),
    ],
)
def test_rows_that_are_too_large_are_a_bug(dtype, rows, heads, wrong_heads, wrong_rows):
    tensors = qkv(dtype, rows, keys=256, heads=heads, size=64)
    output = kernels.tiled(*tensors)
    assert check_attention(*tensors, output).verdict == "rounding"
    enlarge(output[0, wrong_heads, wrong_rows])
    assert check_attention(*tensors, output).verdict == "bug"


def test_split_keys_do_not_excuse_a_row_when_no_other_shows_the_cut():
    """A cut behind the sink would rescale a row, but it would rescale all of them."""
    tensors = with_a_sink(*qkv(rows=32, keys=128))
    output = kernels.tiled(*tensors)
    enlarge(output[0, 2, 9])
    finding = check_attention(*tensors, output)
    assert (finding.verdict, finding.worst) == ("bug", (0, 2, 9))


@pytest.mark.parametrize(("rows", "kv_heads"), [(1, 8), (1, 2), (4, 2)])
def test_stale_values_in_one_kv_head_are_a_bug(rows, kv_heads):
    query, key, value = qkv(rows=rows, keys=4096, heads=8, kv_heads=kv_heads, size=64, gain=0.5)
    stale = value.clone()
    stale[0, 1, 100:103] = torch.randn(3, 64)
    finding = check_attention(query, key, value, kernels.tiled(query, key, stale))
    assert finding.verdict == "bug"
    assert finding.worst.head // (8 // kv_heads) == 1


def test_a_decode_row_is_held_against_the_other_entries_of_its_batch():
    query, key, value = torch.randn(3, 4, 2, 200, 64).bfloat16()
    query = query[:, :, :1]
    output = kernels.tiled(query, key, value)
    enlarge(output[2])
    finding = check_attention(query, key, value, output)
    assert (finding.verdict, finding.worst.batch) == ("bug", 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decode_row_is_held_against_the_other_sequences_of_a_paged_call(dtype):
    call = paged_call([1, 1, 9, 1, 1], [90, 200, 40, 150, 70], dtype)
    output = call.output()
    enlarge(output[1])
    finding = check_attention(*call.tensors, output, **call.spec)
    assert (finding.verdict, finding.worst.row) == ("bug", 1)


def test_an_exact_prefill_is_not_compared_with_a_coarse_decode_kernel():
    call = paged_call([12, 1], [40, 200])
    output = call.output()
    own = (call.query[12:], call.unpaged(call.key)[1], call.unpaged(call.value)[1])
    output[12] = kernels.two_pass(*(x.transpose(0, 1)[None] for x in own))[0, :, 0]
    assert check_attention(*call.tensors, output, **call.spec).verdict == "precision_loss"


def test_a_coarse_kernel_may_hurt_only_the_head_with_large_logits():
    query, key, value = qkv(rows=8, keys=128, heads=8, gain=0.5)
    query[0, 3, :, 0] = key[0, 3, :, 0] = 12
    for kernel in (kernels.eager, kernels.two_pass, held_out_kernels.rounded_parts):
        finding = check_attention(query, key, value, kernel(query, key, value))
        assert (finding.verdict, finding.worst.head) == ("precision_loss", 3)


def test_a_bias_that_is_exact_in_most_heads_may_be_rounded_in_one():
    tensors = qkv(rows=1, keys=64, heads=8)
    bias = torch.randint(-3, 3, (1, 8, 1, 64)).float()
    bias[0, 5] = 20 + torch.randn(64)
    output = kernels.tiled(*tensors, attn_mask=bias.bfloat16())
    assert check_attention(*tensors, output, attn_mask=bias).verdict == "precision_loss"


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**31),
    kernel=st.sampled_from([kernels.eager, kernels.two_pass, *held_out_kernels.COARSE.values()]),
    rows=st.sampled_from([1, 3]),
    heads=st.sampled_from([2, 4, 12]),
    has_sink=st.booleans(),
)
def test_coarse_kernels_get_no_bug_with_unlike_heads(seed, kernel, rows, heads, has_sink):
    torch.manual_seed(seed)
    query, key, value = qkv(rows=rows, keys=96, heads=heads)
    query *= torch.randn(heads, 1, 1).exp()
    tensors = with_a_sink(query, key, value) if has_sink else (query, key, value)
    finding = check_attention(*tensors, kernel(*tensors))
    assert finding.verdict != "bug", str(finding)


@pytest.mark.parametrize("seed", range(4))
def test_rounding_among_the_copies_of_a_token_is_no_skipped_key(seed):
    torch.manual_seed(seed)
    query = torch.randn(1, 1, 1, 32).bfloat16()
    key = (2.5 * torch.randn(1, 1, 2000, 32)).bfloat16()
    value = torch.randn(1, 1, 2000, 32).bfloat16()
    value[:, :, ::3] = value[:, :, :1]
    logits = query.float() @ key.float().mT * 32**-0.5
    logits[..., ::3] -= 0.04  # One step of bfloat16 is 0.06 at the largest logit.
    output = (logits.softmax(dim=-1) @ value.float()).bfloat16()
    found = check_attention(query, key, value, output)
    assert not any("skipped" in sentence for sentence in found.evidence), found.evidence
