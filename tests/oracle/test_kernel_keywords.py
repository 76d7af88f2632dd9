"""Alignment, two-sided windows, float8 scales, the log-sum-exp, and what an assertion demands."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.nn.attention.bias import causal_lower_right

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from tests.oracle.paged import offsets, one_sequence
from tests.oracle.strategies import any_call
from vllm_toy import assert_attention_close, check_attention, reference_attention
from vllm_toy.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def test_the_last_query_may_stand_on_the_last_key():
    tensors = qkv(rows=5, keys=16)
    output = F.scaled_dot_product_attention(*tensors, causal_lower_right(5, 16))
    assert_attention_close(*tensors, output, is_causal=True, query_offset="end")
    assert check_attention(*tensors, output, is_causal=True).causes[0] == "causal_misaligned"


def test_an_unstated_alignment_passes_as_in_sdpa_and_warns():
    tensors = qkv(rows=5, keys=16)
    output = F.scaled_dot_product_attention(*tensors, is_causal=True)
    with pytest.warns(UserWarning, match="FlashAttention aligns at the end") as caught:
        assert_attention_close(*tensors, output, is_causal=True)
    assert caught[0].filename == __file__
    assert "FlashAttention aligns" in str(check_attention(*tensors, output, is_causal=True))
    assert_attention_close(*tensors, output, is_causal=True, query_offset=0)


@pytest.mark.parametrize("window", [(4, 0), (4, 4), (4, 2), (0, 6), (-1, 3), (3, -1), (-1, 0)])
def test_a_window_has_two_sides(window):
    tensors = [x[0].transpose(0, 1) for x in qkv(rows=20, keys=30)]
    output = one_sequence(*tensors, window=window)
    spec = {"layout": "NHD", "query_offset": "end"}
    assert_attention_close(*tensors, output, window=window, **spec)
    left, right = window
    for other in ((left + 1, right), (left, right + 1)):
        assert check_attention(*tensors, output, window=other, **spec).verdict == "bug"


def float8_call(k_scale, v_scale):
    """Its kernel multiplies the cache back into bfloat16, as vLLM's Triton kernel does."""
    q, k, v = qkv(rows=1, keys=300, heads=8, kv_heads=2, size=64)
    stored = []
    restored = []
    for x, scale in ((k, k_scale), (v, v_scale)):
        by_head = torch.tensor(scale).view(-1, 1, 1)
        stored.append((x / by_head).to(torch.float8_e4m3fn))
        restored.append((stored[-1].float() * by_head).bfloat16())
    return (q, *stored), kernels.tiled(q, *restored)


@pytest.mark.parametrize(("k_scale", "v_scale"), [(0.25, 0.5), ([0.3, 0.07], [0.9, 0.011])])
def test_a_sound_float8_kernel_is_within_rounding_and_a_small_fault_is_not(k_scale, v_scale):
    tensors, output = float8_call(k_scale, v_scale)
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    assert_attention_close(*tensors, output, **scales, fail_on="precision_loss")
    assert check_attention(*tensors, output, **scales, scale=0.14).verdict == "bug"
    unscaled = kernels.tiled(*(x.bfloat16() for x in tensors))
    assert check_attention(*tensors, unscaled, **scales).causes[0] == "kv_scale"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_log_sum_exp_of_a_fused_kernel(dtype):
    tensors = qkv(dtype, rows=200, gain=1.5)
    output, lse = cpu_flash_attention(*tensors, is_causal=True)
    assert_attention_close(*tensors, output, is_causal=True, lse=lse, fail_on="precision_loss")
    one_row = lse.clone()
    one_row[0, 2, 150] += 1
    for wrong, words in (
        (lse / math.log(2), "base 2"),
        (lse + 0.7, "0.7 is added"),
        (one_row, "head 2; row 150"),
        (lse * torch.nan, "off by up to inf"),
    ):
        finding = check_attention(*tensors, output, is_causal=True, lse=wrong)
        assert (finding.verdict, finding.causes) == ("bug", ("lse_wrong",))
        assert words in str(finding)


@settings(max_examples=40)
@given(any_call())
def test_a_float32_log_sum_exp_is_within_rounding(call):
    *tensors, spec = call
    inputs = kernels.Inputs.of(*tensors, spec)
    logits = inputs.logits(torch.float32)
    if inputs.sinks is not None:
        logits = torch.cat([logits, inputs.sinks], dim=-1)
    output = reference_attention(*tensors, **spec).to(tensors[0].dtype)
    finding = check_attention(*tensors, output, lse=logits.logsumexp(-1), **spec)
    assert finding.verdict == ("rounding" if finding.rows else "unchecked")


def test_a_log_sum_exp_of_rounded_logits_loses_precision():
    q, k, v = qkv(gain=2)
    lse = (q @ k.mT * 32**-0.5).float().logsumexp(-1)
    assert check_attention(q, k, v, kernels.tiled(q, k, v), lse=lse).verdict == "precision_loss"


def test_the_log_sum_exp_of_packed_sequences_in_either_order():
    tensors = qkv()
    mask = torch.block_diag(torch.ones(6, 6), torch.ones(10, 10)).log().bfloat16()
    output, lse = cpu_flash_attention(*tensors, attn_mask=mask)
    packed = [x[0].transpose(0, 1) for x in (*tensors, output)]
    spec = {"cu_seqlens_q": offsets([6, 10]), "cu_seqlens_k": offsets([6, 10])}
    assert_attention_close(*packed, **spec, lse=lse[0])
    assert_attention_close(*packed, **spec, lse=lse[0].T)
    lse[0, 1, 9] = 0
    finding = check_attention(*packed, **spec, lse=lse[0])
    assert (finding.causes, finding.worst) == (("lse_wrong",), (0, 1, 9))


def test_flash_attentions_defaults_turn_their_features_off():
    tensors = qkv()
    defaults = {"window": (-1, -1), "softcap": 0.0, "scale": None, "alibi_slopes": None}
    assert_attention_close(*tensors, kernels.tiled(*tensors), **defaults, require_exercised=True)


def test_a_wrong_layout_brings_no_warning_about_alignment():
    q, k, v = qkv()
    grouped = (q, k[:, :2], v[:, :2])
    output = kernels.tiled(*grouped, is_causal=True)
    finding = check_attention(*(x.transpose(1, 2) for x in (*grouped, output)), is_causal=True)
    assert (finding.causes, finding.warnings) == (("layout",), ())


def test_a_keyword_that_the_input_never_reaches_warns_or_fails():
    tensors = qkv()
    output = kernels.tiled(*tensors)
    with pytest.warns(UserWarning, match="Not exercised: softcap"):
        assert_attention_close(*tensors, output, softcap=1000.0)
    with pytest.raises(AssertionError, match="do not exercise softcap"):
        assert_attention_close(*tensors, output, softcap=1000.0, require_exercised=True)


def test_rows_that_were_left_out_for_their_inputs_warn():
    q, k, v = qkv()
    output = kernels.tiled(q, k, v)
    k[0, 1, 3] = torch.nan
    with pytest.warns(UserWarning, match="were left out: 16"):
        assert_attention_close(q, k, v, output)


def test_an_assertion_may_fail_on_lost_precision():
    tensors = qkv(gain=3)
    output = kernels.eager(*tensors)
    assert_attention_close(*tensors, output)
    with pytest.raises(AssertionError, match="precision_loss"):
        assert_attention_close(*tensors, output, fail_on="precision_loss")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"fail_on": "rounding"}, "fail_on must be"),
        ({"require_exercise": True}, "did you mean 'require_exercised'"),
        ({"softmax_scale": 0.1}, "did you mean 'scale'"),
        ({"block_mask": None}, "did you mean 'mask_mod'"),
        ({"seqused_k": [16]}, "did you mean 'cache_seqlens'"),
        ({"softcap": -1.0}, "softcap must be a positive number"),
        ({"query_offset": "start"}, "a whole number or 'end'"),
        ({"window": (1, 2, 3)}, r"or \(left, right\)"),
        ({"window": (-2, 0)}, "each side of window"),
        ({"k_scale": 0.0}, "k_scale must be positive"),
        ({"v_scale": [1.0, 2.0, 3.0]}, "one for each of 4 KV heads"),
        ({"lse": torch.zeros(1, 16, 4)}, r"lse must be \[B, H, L\]"),
    ],
)
def test_bad_keywords_get_one_line(spec, words):
    q, k, v = qkv()
    with pytest.raises(InputError, match=words):
        assert_attention_close(q, k, v, q, **spec)
