import pytest
import torch

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from vllm_toy import check_attention


def health(*tensors, **spec):
    finding = check_attention(*tensors, kernels.tiled(*tensors, **spec), **spec)
    assert finding.verdict == "rounding"
    return set(finding.health)


def test_a_dead_model_with_a_correct_kernel():
    tensors = [x * 1e-4 for x in qkv(torch.float32)]
    for x in tensors:
        x[..., ::2] = 0
    expected = {"dead_query", "dead_key", "dead_value", "many_zeros", "uniform_attention"}
    assert health(*tensors, is_causal=True) == expected


def test_one_quiet_head_is_normal():
    tensors = qkv()
    for x in tensors:
        x[:, 0] = 0
    assert health(*tensors) == set()


@pytest.mark.parametrize("filler", [0.0, 0.5])
def test_empty_rows_are_reported_and_left_out(filler):
    tensors = qkv()
    spec = {"is_causal": True, "attn_mask": torch.arange(16) >= 4}
    output = kernels.tiled(*tensors, **spec)
    output[:, :, :4] = filler
    finding = check_attention(*tensors, output, **spec)
    assert (finding.verdict, finding.health, finding.rows) == ("rounding", ("empty_rows",), 4 * 12)
    assert finding.rows_without_keys == 4 * 4
    assert "Left out of 64 rows: 16 without a key to see." in str(finding)


@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_an_empty_row_that_is_not_finite_is_a_bug(filler):
    q, k, v = qkv()
    spec = {"is_causal": True, "attn_mask": torch.arange(16) >= 3}
    output = kernels.tiled(q, k, v, **spec).nan_to_num(0)
    output[:, 2, 1:3, 5] = filler
    finding = check_attention(q, k, v, output, **spec)
    assert (finding.verdict, finding.causes, finding.worst) == ("bug", ("non_finite",), (0, 2, 1))
    assert "rows 1-2" in str(finding)

    q[:, 2, 1:3] = torch.nan  # Then an earlier layer is to blame.
    assert check_attention(q, k, v, output, **spec).verdict == "rounding"


def test_nan_in_the_keys_excuses_the_empty_rows_of_its_own_head():
    q, k, v = qkv()
    spec = {"is_causal": True, "attn_mask": torch.arange(16) >= 3}
    output = kernels.tiled(q, k, v, **spec).nan_to_num(0)
    k[:, 2] = torch.nan
    output[:, 2] = torch.nan
    finding = check_attention(q, k, v, output, **spec)
    assert (finding.verdict, finding.rows_without_keys) == ("rounding", 4 * 3)
    assert "non_finite_input" in finding.health

    output[:, 1, 0] = torch.nan
    finding = check_attention(q, k, v, output, **spec)
    assert (finding.verdict, finding.worst) == ("bug", (0, 1, 0))


def test_non_finite_inputs_are_reported_and_left_out():
    q, k, v = qkv()
    q[0, 1, 3] = torch.nan
    assert health(q, k, v) == {"non_finite_input"}
    assert check_attention(q * torch.nan, k, v, v).verdict == "unchecked"


def test_logits_near_the_float16_limit():
    assert "overflow_risk" in health(*qkv(torch.float32, gain=150))
