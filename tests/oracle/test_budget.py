"""Sound kernels never get `bug`, and those with float32 logits get `rounding`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from scripts.benchmarks.verdicts import held_out_kernels, kernels
from tests.oracle.calls import qkv
from tests.oracle.strategies import any_call
from vllm_toy import check_attention

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_sound(name, tensors, spec):
    # A plain softmax leaves NaN in a row that sees no key, which is a fault of its own.
    bias = kernels.Inputs.of(*tensors, spec).bias
    sees_keys = bias.isfinite().any(dim=-1, keepdim=True)
    output = kernels.SOUND[name](*tensors, **spec).where(sees_keys, 0)
    finding = check_attention(*tensors, output, **spec)
    if finding.verdict == "unchecked":
        assert "empty_rows" in finding.health
    elif name in kernels.FINE:
        assert finding.verdict == "rounding", str(finding)
    else:
        overflowed = "non_finite" in finding.causes and tensors[0].dtype == torch.float16
        assert finding.verdict != "bug" or overflowed, str(finding)


@settings(max_examples=250)
@given(any_call(), st.sampled_from(list(kernels.SOUND)))
def test_any_call(call, name):
    *tensors, spec = call
    assume(kernels.supports(name, spec))
    assert_sound(name, tensors, spec)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("keys", "gain"), [(1, 1), (2, 1), (4096, 30), (131072, 1), (131072, 2)])
@pytest.mark.parametrize(
    "name", ["sdpa_flash", "split_kv", "eager", "rounded_statistics", "truncating"]
)
def test_from_one_key_to_131072_and_logits_in_the_thousands(name, keys, gain, dtype):
    assert_sound(name, qkv(dtype, 4, keys, heads=1, gain=gain), {})


@pytest.mark.parametrize("seed", [41, 69, 82, 89, 105, 130, 147])
def test_truncation_is_not_taken_for_a_fault_that_shrinks_rows(seed):
    torch.manual_seed(seed)
    q, k, _ = torch.randn(3, 1, 1, 300, 16)
    q = 1 + 0.1 * q[:, :, :64]
    k = 0.5 * k
    # The rows are alike, and values grow with their logits: another scale mostly rescales a row.
    logits = 2 * k.mean(dim=-1, keepdim=True)
    v = torch.randn(16) + 0.5 * torch.randn(16) * logits
    v = v + v.mean(dim=2, keepdim=True) * logits
    assert_sound("truncating", [x.bfloat16() for x in (q, k, v)], {})


def test_rounded_logits_are_precision_loss_with_advice():
    q, k, v = qkv()
    finding = check_attention(q, k + 100, v, kernels.eager(q, k + 100, v))
    assert (finding.verdict, finding.causes) == ("precision_loss", ("logits_low_precision",))
    assert finding.relative_error > 0.05
    assert "in float32" in str(finding)


def test_rounded_statistics_are_precision_loss():
    tensors = qkv(rows=64, keys=8192)
    finding = check_attention(*tensors, kernels.rounded_statistics(*tensors))
    assert (finding.verdict, finding.causes) == ("precision_loss", ("softmax_low_precision",))


def test_tf32_passes_only_when_declared():
    def tf32(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    q, k, v = qkv(torch.float32, 128, gain=2)
    output = tf32((tf32(q) @ tf32(k).mT * 32**-0.5).softmax(-1)) @ tf32(v)
    assert check_attention(q, k, v, output, dtype="tf32").verdict == "rounding"
    undeclared = check_attention(q, k, v, output)
    assert undeclared.verdict == "bug"
    assert "dtype='tf32'" in str(undeclared)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_inputs(dtype):
    tensors = qkv(rows=64)
    narrow = [x.to(dtype) for x in tensors]
    output = F.scaled_dot_product_attention(*(x.bfloat16() for x in narrow))
    assert check_attention(*narrow, output).verdict == "rounding"
    assert check_attention(*tensors, output, dtype=dtype).verdict == "rounding"
    assert check_attention(*narrow, output, is_causal=True).causes[0] == "causal_dropped"


def test_a_long_float32_sequence_is_rounding_for_sdpa_and_for_plain_softmax():
    q, k, v = torch.randn(3, 1, 32768, 192)
    rows = q[:, :256]
    outputs = F.scaled_dot_product_attention(rows, k, v), (rows @ k.mT * 192**-0.5).softmax(-1) @ v
    for output in outputs:
        finding = check_attention(rows, k, v, output)
        assert finding.verdict == "rounding"
        assert 0 < finding.max_abs_error < 1e-6
        assert 0 < finding.relative_error < 1e-5


@pytest.mark.parametrize("row", [0, 299, 300, 999])
def test_samples_include_the_ends_of_every_sequence(row):
    tensors = qkv(rows=1000)
    spec = {"seq_lens": [300, 700]}
    output = kernels.tiled(*tensors, **spec)
    assert check_attention(*tensors, output, max_rows=8, **spec).rows == 8 * 4
    output[0, 2, row] += 1
    assert check_attention(*tensors, output, max_rows=8, **spec).worst == (0, 2, row)


def test_rounded_log_sums_of_split_keys_may_single_out_the_rows_across_a_cut():
    """Each row attends to its neighbours, and a common offset makes the log-sums large."""
    query, key, value = qkv(torch.float16, rows=144, heads=4, size=64, gain=0.5)
    query[..., 0] = key[..., 0] = 20
    output = held_out_kernels.rounded_parts(query, key, value, is_causal=True, window=6)
    finding = check_attention(query, key, value, output, is_causal=True, window=6)
    assert finding.verdict == "precision_loss"
