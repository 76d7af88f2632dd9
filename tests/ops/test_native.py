"""The compiled CPU kernels, and life without a compiler. `test_ops` judges their RoPE."""

import functools
import logging
import math
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy import check_attention, ops
from vllm_toy.ops import cpu, native

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
compiled = pytest.mark.skipif(
    not shutil.which(os.environ.get("CXX") or "c++"), reason="there is no C++ compiler"
)


@compiled
def test_they_build_and_serve_the_ops(monkeypatch):
    monkeypatch.setattr(native, "rotate", lambda *args: "compiled")
    x = torch.zeros(4, 2, 8)
    assert ops.apply_rotary_emb_vit(x, x, torch.zeros(4, 8)) == ("compiled", "compiled")


@compiled
def test_results_round_as_torch_does():
    special = [0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, math.inf, -math.inf, math.nan]
    cos = torch.cat([torch.tensor(special), torch.randn(1000)])
    x = torch.tensor([1, 0], dtype=torch.bfloat16).expand(len(cos), 1, 2)
    rotated = native.rotate(x, torch.stack([cos, torch.zeros_like(cos)], dim=-1), True)
    torch.testing.assert_close(rotated[:, 0, 0], cos.bfloat16(), rtol=0, atol=0, equal_nan=True)


@compiled
@given(dtypes, st.integers(0, 70), st.sampled_from([1, 24, 577]))
def test_the_norm_rounds_once(dtype, rows, size):
    x, weight = torch.randn(size, 2, rows).to(dtype).permute(1, 2, 0), torch.randn(size).to(dtype)
    exact = F.rms_norm(x.double(), [size], weight.double(), 0.1)
    roundoff = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(
        native.rms_norm(x, weight, 0.1).double(), exact, rtol=roundoff, atol=0
    )


@compiled
@given(
    dtypes,
    st.integers(1, 3),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 64, 65, 5000]),
    st.sampled_from([3, 64, 104]),
    st.sampled_from([1, 8]),
)
def test_scattered_attention_is_within_rounding(dtype, length, kv_heads, keys, size, spread):
    query = (spread * torch.randn(2, length, 4, size)).to(dtype)
    entries = (1 + torch.randn(2 * kv_heads * keys, 2 * size)).to(dtype)
    rows = torch.randperm(len(entries)).view(2, kv_heads, keys)
    visible = (torch.rand(2, 1, length, keys) < 0.7).index_fill(-1, torch.tensor(0), True)
    output = native.attend(query.flatten(0, 1), entries, rows, visible, 0.2).view(query.shape)
    key, value = entries[rows].chunk(2, dim=-1)
    finding = check_attention(
        query.transpose(1, 2), key, value, output.transpose(1, 2), attn_mask=visible, scale=0.2
    )
    assert finding.verdict == "rounding"


def flashed(query, key, value, scale=None):
    if not native.can_flash(query, key, value):
        pytest.skip("the blocked kernel is not built for this CPU")
    return cpu._flash(query, key, value, scale)


@compiled
@given(dtypes, st.sampled_from([0.01, 1, 4, 30, 1e20]), st.sampled_from([0, 7, 40_000]))
def test_gelu_rounds_once(dtype, spread, count):
    x = (spread * torch.randn(count, 2)).to(dtype)[:, 0]
    exact = F.gelu(x.double(), approximate="tanh")
    roundoff = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(native.tanh_gelu(x).double(), exact, rtol=roundoff, atol=1e-7)


@compiled
def test_gelu_hides_no_value_that_is_not_finite():
    assert not native.tanh_gelu(torch.tensor([math.nan, math.inf, -math.inf])).isfinite().any()


@pytest.mark.parametrize(
    ("seq_lens", "pays"), [([1024, 768], True), ([64] * 20, False), ([513], False)]
)
def test_with_only_avx2_short_images_stay_with_torch(monkeypatch, seq_lens, pays):
    monkeypatch.setattr(native, "has_flash", lambda dtype: dtype == torch.float32)
    assert cpu._flash_pays(seq_lens) == pays


@given(
    dtypes,
    st.sampled_from([1, 2, 63, 64, 65, 129, 700]),
    st.integers(1, 3),
    st.sampled_from([4, 64, 104]),
    st.sampled_from([0.01, 1, 4, 300]),
    st.sampled_from([None, 0.3]),
    st.booleans(),
)
def test_blocked_attention_is_within_rounding(dtype, length, heads, size, spread, scale, by_head):
    qkv = torch.randn(length, 3, heads, size) * torch.tensor([spread, 1, 1]).view(3, 1, 1)
    qkv = qkv.to(dtype)
    if by_head:
        qkv = qkv.transpose(0, 2).contiguous().transpose(0, 2)
    output = flashed(*qkv.unbind(1), scale)
    finding = check_attention(*qkv.unbind(1), output, scale=scale, layout="NHD")
    assert finding.verdict == "rounding"


@given(dtypes)
def test_blocked_attention_keeps_nan_where_it_belongs(dtype):
    query, key, value = torch.randn(3, 70, 3, 8).to(dtype)
    query[5, 0, 1] = key[66, 1, 0] = value[3, 2, 7] = math.nan
    expected = torch.zeros(70, 3, 8, dtype=torch.bool)
    expected[5, 0] = expected[:, 1] = expected[:, 2, 7] = True
    assert torch.equal(flashed(query, key, value).isnan(), expected)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_torch_takes_over_and_one_line_says_so(compiler, monkeypatch, caplog):
    x, table = torch.randn(6, 2, 8), ops.precompute_freqs_real_2d(8, 2, 3, 1e4).flatten(0, 1)
    expected = ops.apply_rotary_emb_vit(x, x, table)
    caplog.clear()
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(native, "library", functools.cache(native.library.__wrapped__))
    monkeypatch.setattr(native, "logger", logging.getLogger("seen by caplog"))
    for _ in range(2):
        torch.testing.assert_close(ops.apply_rotary_emb_vit(x, x, table), expected)
    (line,) = caplog.messages
    assert f"with '{compiler}', and uses slower torch ops" in line


def test_gradients_still_flow():
    x = torch.randn(6, 2, 8, requires_grad=True)
    table = ops.precompute_freqs_real_2d(8, 2, 3, 1e4).flatten(0, 1)
    ops.apply_rotary_emb_vit(x, x, table)[0].square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
