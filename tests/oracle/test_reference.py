import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from tests.oracle.strategies import any_call
from vllm_toy import check_attention, reference_attention

EXACT = {"atol": 1e-10, "rtol": 1e-9}


@given(any_call(dtypes=[torch.float64]))
def test_any_mix_of_keywords_matches_the_dense_formula(call):
    *tensors, spec = call
    expected = kernels.exact(*tensors, **spec)
    torch.testing.assert_close(
        reference_attention(*tensors, **spec), expected, atol=1e-8, rtol=1e-8
    )


@pytest.mark.parametrize("rows", [7, 700])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "additive"])
def test_matches_sdpa(rows, masking):
    q, k, v = qkv(torch.float64, rows, rows + 3, kv_heads=2)
    spec = {
        "none": {"scale": 0.4},
        "causal": {"is_causal": True},
        "bool": {"attn_mask": torch.randn(4, rows, rows + 3) > -1},
        "additive": {"attn_mask": torch.randn(rows, rows + 3).double()},
    }[masking]
    expected = F.scaled_dot_product_attention(q, k, v[..., :20], enable_gqa=True, **spec)
    torch.testing.assert_close(reference_attention(q, k, v[..., :20], **spec), expected, **EXACT)


def test_matches_flex_attention():
    tensors = qkv(torch.float64, 40, kv_heads=2, gain=3)
    spec = {"is_causal": True, "window": 9, "softcap": 8.0, "seq_lens": [15, 25]}
    spec["alibi_slopes"] = torch.tensor([0.5, 0.25, 0.125, 0.0625])
    expected = kernels.flex(*tensors, **spec)
    torch.testing.assert_close(reference_attention(*tensors, **spec), expected, **EXACT)


@pytest.mark.parametrize(
    ("model", "extras"),
    [("gemma2", {"softcap": 5.0}), ("gpt_oss", {"sinks": torch.arange(4.0)}), ("mistral", {})],
)
def test_matches_transformers_eager_attention(model, extras):
    code = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    from transformers.masking_utils import sliding_window_causal_mask_function

    q, k, v = qkv(torch.float32, kv_heads=2, gain=2)
    steps = torch.arange(16)
    sees = sliding_window_causal_mask_function(5)(0, 0, steps[:, None], steps)
    module = types.SimpleNamespace(
        num_key_value_groups=2, training=False, sinks=extras.get("sinks")
    )
    expected, _ = code.eager_attention_forward(
        module, q, k, v, sees.float().log()[None, None], scaling=0.2, softcap=extras.get("softcap")
    )
    got = reference_attention(q, k, v, is_causal=True, window=5, scale=0.2, **extras)
    torch.testing.assert_close(got.transpose(1, 2).float(), expected)


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize(
    "spec",
    [
        {"attn_mask": torch.arange(20) < 16},
        {"attn_mask": (torch.arange(20) >= 16) * torch.finfo(torch.float32).min},
        {"is_causal": True},
        {"key_indices": torch.tensor([[0, 3, 3, -1, 15]]).expand(16, -1)},
    ],
)
def test_hidden_keys_may_hold_anything(spec, garbage):
    q, k, v = qkv(torch.float32, 16, 20)
    clean = reference_attention(q, k, v, **spec)
    k[:, :, 16:] = v[:, :, 16:] = garbage
    torch.testing.assert_close(reference_attention(q, k, v, **spec), clean, **EXACT)
    finding = check_attention(q, k, v, clean.float(), **spec)
    assert (finding.verdict, finding.health) == ("rounding", ())


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_compressed_cache_form(phase):
    """One shared KV head: a window, then compressed rows, under one index."""
    tokens = 8 if phase == "prefill" else 1
    size = 32
    sinks = torch.randn(4)
    q = torch.randn(tokens, 4, size)
    window = torch.randn(8, 1, size)
    compressed = torch.randn(5, 1, size)
    recent = torch.arange(8).expand(8, 8).masked_fill(~torch.ones(8, 8).tril().bool(), -1)
    if phase == "decode":  # A ring that has wrapped, with a slot that was never written.
        recent = torch.tensor([[5, 6, 7, 0, 1, -1, -1, -1]])
        window[2] = torch.nan
    indices = torch.cat([recent, torch.randint(8, 13, (tokens, 3))], dim=1)
    gathered = torch.cat([window, compressed])[indices, 0]
    logits = (q @ gathered.mT * size**-0.5).masked_fill(indices[:, None] < 0, -torch.inf)
    before = (
        torch.cat([logits, sinks.expand(tokens, 4)[..., None]], -1).softmax(-1)[..., :-1] @ gathered
    )
    angles = torch.rand(tokens, 4) * 6
    tail = (
        torch.view_as_complex(before[..., -8:].unflatten(-1, (4, 2)))
        * (-1j * angles).exp()[:, None]
    )
    after = torch.cat([before[..., :-8], torch.view_as_real(tail).flatten(-2)], dim=-1)

    tensors = (q, window, window)
    table = torch.cat([angles.cos(), angles.sin()], dim=-1)
    spec = {"layout": "NHD", "compressed_key": compressed, "key_indices": indices, "sinks": sinks}
    torch.testing.assert_close(reference_attention(*tensors, **spec).float(), before)
    torch.testing.assert_close(
        reference_attention(*tensors, **spec, inverse_rope=table).float(), after
    )
    assert check_attention(*tensors, after, **spec, inverse_rope=table).verdict == "rounding"
    assert check_attention(*tensors, before, **spec, inverse_rope=table).causes == ("rope_missing",)


def test_numpy_in_gives_float64_numpy_out():
    q, k, v = (x[0].numpy() for x in qkv(torch.float32))
    result = reference_attention(q, k, v)
    assert (type(result), result.dtype, result.shape) == (np.ndarray, np.float64, (4, 16, 32))


def test_a_tensor_on_another_device_is_copied_before_it_is_widened():
    class OnHpu(torch.Tensor):
        """Loses float64, as a Gaudi does, until it is brought to the CPU."""

        is_cpu = False

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.Tensor.cpu:
                return result.as_subclass(torch.Tensor)
            assert (
                getattr(result, "dtype", None) is not torch.float64
                if func.__name__ != "__get__"
                else True
            )
            return result

    tensors = qkv()
    moved = reference_attention(*(x.as_subclass(OnHpu) for x in tensors))
    assert torch.equal(moved, reference_attention(*tensors))
