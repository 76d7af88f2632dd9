"""What is particular to the HPU back end, and that the stand-in would notice a breach."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import gaudi
from vllm_toy import check_attention, ops
from vllm_toy.errors import UnsupportedError
from vllm_toy.ops import hpu
from vllm_toy.ops.hpu import bucket_for, buckets_up_to


@pytest.fixture
def kernels():
    with gaudi.standin() as module:
        yield module


@pytest.mark.parametrize(
    ("setting", "dtype", "expected"),
    [
        ("", torch.bfloat16, ("none", torch.bfloat16)),
        ("0", torch.bfloat16, ("none", torch.bfloat16)),
        ("TRUE", torch.bfloat16, ("fp32", torch.bfloat16)),
        ("1", torch.float32, ("none", torch.float32)),
        ("1", torch.float16, ("none", torch.float32)),
    ],
)
def test_fp32_softmax_is_asked_for_only_where_the_kernel_accepts_it(
    kernels, monkeypatch, setting, dtype, expected
):
    monkeypatch.setenv("VLLM_FP32_SOFTMAX_VISION", setting)
    x = torch.randn(5, 2, 8).to(dtype)
    assert ops.packed_attention(x, x, x, [5]).dtype == dtype
    assert [call[:2] for call in kernels.calls] == [expected]


def test_a_masked_call_that_would_reach_two_gibibytes_is_tiled(kernels):
    count, size = 23000, bucket_for(23000)
    query, key, value = torch.randn(3, size, 1, 4)
    is_real = torch.arange(size) < count
    whole = kernels.FusedSDPA.apply(
        *(x.transpose(0, 1)[None] for x in (query, key, value)), is_real.view(1, 1, 1, -1)
    )
    assert whole.isnan().all()
    output = hpu.attend_padded(query, key, value, is_real)
    real = (x[:count] for x in (query, key, value, output))
    assert check_attention(*real, layout="NHD", max_rows=64).verdict == "rounding"


@given(st.integers(1, 12100))
def test_every_length_has_a_warmed_bucket_close_above_it(length):
    assert bucket_for(length) in buckets_up_to(12100)
    assert 0 <= bucket_for(length) - length < max(128, length / 8)


@pytest.mark.parametrize(
    "arguments",
    [
        (None, 0.0, False, None, None),
        (None, 0.0, False, None, "fp32"),
        (None, 0, False, None, "None"),
        (None, 0.0, False, None, "None", None, None, "left", False, False, (-1, -1)),
        (torch.ones(4, 4, dtype=torch.bool),),
        (torch.ones(1, 1, 1, 4, dtype=torch.int64),),
        (torch.zeros(1, 1, 1, 4, dtype=torch.bool),),
    ],
)
def test_the_stand_in_rejects_what_some_release_would(kernels, arguments):
    x = torch.randn(1, 2, 4, 8)
    with pytest.raises((RuntimeError, TypeError), match=r"Habana contract|positional"):
        kernels.FusedSDPA.apply(x, x, x, *arguments)


def test_the_stand_in_aligns_a_causal_mask_to_the_top_left(kernels):
    query, key = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 16, 8)
    output = kernels.FusedSDPA.apply(query, key, key, None, 0.0, True)
    assert (
        check_attention(query, key, key, output, is_causal=True, query_offset=12).causes[0]
        == "causal_misaligned"
    )


@pytest.mark.parametrize(
    "breach",
    [
        torch.Tensor.double,
        torch.view_as_complex,
        torch.Tensor.tolist,
        torch.nonzero,
        lambda x: bool(x[0, 0]),
    ],
)
def test_the_guard_rejects_what_an_hpu_cannot_do_cheaply(breach):
    x = torch.randn(3, 2)
    with pytest.raises(RuntimeError, match=r"HPU lacks|reads values"), gaudi.guard():
        breach(x)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpex.kernels", None)
    x = torch.randn(5, 2, 8)
    with pytest.raises(UnsupportedError, match="Habana's PyTorch bridge"):
        hpu.attend(x, x, x, [5], None)
