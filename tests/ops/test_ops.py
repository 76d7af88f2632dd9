"""The ops on the CPU back end and on the HPU back end under the stand-in."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import gaudi
from vllm_toy import check_attention, check_rope, ops
from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.ops import native, portable

grids = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=4)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def table(head_size, grids):
    return torch.cat(
        [ops.precompute_freqs_real_2d(head_size, *grid, 1e4).flatten(0, 1) for grid in grids]
    )


@contextlib.contextmanager
def running_on(backend):
    with contextlib.ExitStack() as stack:
        if backend == "hpu":
            stack.enter_context(gaudi.standin())
            stack.enter_context(gaudi.guard())
        if backend == "cpu without a compiler":
            stack.enter_context(mock.patch.object(native, "library", return_value=None))
        yield


def test_the_table_holds_row_then_column_angles_as_cosines_then_sines():
    angles = [3 * 1.0, 3 * 100**-0.5, 5 * 100**-0.25, 5 * 100**-0.75]
    result = ops.precompute_freqs_real_2d(8, 4, 6, 100.0)
    assert (result.shape, result.dtype) == ((4, 6, 8), torch.float32)
    assert result[3, 5].tolist() == pytest.approx([*map(math.cos, angles), *map(math.sin, angles)])


@pytest.mark.parametrize("backend", ["cpu", "cpu without a compiler", "hpu"])
@given(
    grids,
    dtypes,
    st.sampled_from([4, 12, 64, 104]),
    st.booleans(),
    st.sampled_from([(), (2,)]),
    st.integers(0, 1),
)
def test_rotation_is_within_rounding_and_leaves_its_inputs(
    backend, grids, dtype, head_size, interleaved, batch, misalign
):
    cos_sin = table(head_size, grids)
    fused = torch.randn(*batch, len(cos_sin), 5, head_size + misalign).to(dtype)[..., misalign:]
    before, (query, key) = fused.clone(), fused.split([4, 1], dim=-2)
    with running_on(backend):
        rotated = ops.apply_rotary_emb_vit(query, key, cos_sin, interleaved)
    assert torch.equal(fused, before)
    assert [x.dtype for x in rotated] == [dtype, dtype]
    assert (
        check_rope(query, key, *rotated, grids=grids, interleaved=interleaved).verdict == "rounding"
    )


@pytest.mark.parametrize("backend", ["cpu", "hpu"])
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(sum),
    dtypes,
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 0.3]),
)
def test_attention_is_within_rounding(backend, seq_lens, dtype, kv_heads, scale):
    query, key, value = (
        2 * torch.randn(sum(seq_lens), heads, 16).to(dtype) for heads in (4, kv_heads, kv_heads)
    )
    with running_on(backend):
        output = ops.packed_attention(query, key, value, seq_lens, scale)
    assert output.dtype == dtype
    assert (
        check_attention(
            query, key, value, output, seq_lens=seq_lens, scale=scale, layout="NHD"
        ).verdict
        == "rounding"
    )


def test_no_call_spans_two_images(monkeypatch):
    seen, sdpa, flash = [], portable.sdpa, native.flash
    monkeypatch.setattr(
        native, "flash", lambda q, k, *rest: seen.append((len(q), len(k))) or flash(q, k, *rest)
    )
    monkeypatch.setattr(
        portable,
        "sdpa",
        lambda q, k, *rest: seen.append((q.shape[2], k.shape[2])) or sdpa(q, k, *rest),
    )
    x = torch.randn(16, 2, 8)
    ops.packed_attention(x, x, x, [6, 10])
    assert seen == [(6, 6), (10, 10)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.precompute_freqs_real_2d(6, 2, 2, 1e4), "divisible by 4"),
        (lambda x: ops.apply_rotary_emb_vit(x, x, torch.zeros(5, 8)), "cos_sin"),
        (lambda x: ops.packed_attention(x, x, x, [0, 6, 16]), "add up to 16"),
        (lambda x: ops.packed_attention(x[None], x, x, [16]), r"\[N, H, D\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.zeros(16, 2, 8))


def test_an_unknown_device_is_refused():
    x = torch.zeros(4, 2, 8, device="meta")
    with pytest.raises(UnsupportedError, match="meta"):
        ops.packed_attention(x, x, x, [4])
