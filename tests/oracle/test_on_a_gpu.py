"""The reference follows its tensors to a GPU, and judges that GPU's own kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from scripts.verdicts import kernels
from tests.oracle.calls import qkv
from tests.oracle.test_causes import FAULTS
from vllm_toy import check_attention, check_rope, ops, reference_attention

pytestmark = pytest.mark.cuda


def on_gpu(tensors):
    return [x.cuda() for x in tensors]


@pytest.mark.parametrize("kernel", [kernels.tiled, kernels.eager])
@pytest.mark.parametrize(("cause", "shape", "intended", "computed", "words"), FAULTS)
def test_findings_are_those_of_the_cpu(cause, shape, intended, computed, words, kernel):
    inputs = qkv(**shape)
    for spec in (intended, computed):
        tensors = [*inputs, kernel(*inputs, **spec)]
        expected = check_attention(*tensors, **intended)
        found = check_attention(*on_gpu(tensors), **intended)
        assert (found.verdict, found.causes) == (expected.verdict, expected.causes)
        assert found.not_exercised == expected.not_exercised


def test_the_reference_stays_on_the_gpu():
    inputs = qkv()
    exact = reference_attention(*on_gpu(inputs), is_causal=True)
    assert exact.is_cuda
    torch.testing.assert_close(exact.cpu(), reference_attention(*inputs, is_causal=True))


def test_a_rope_fault_is_named():
    query, key = torch.randn(2, 16, 4, 32, dtype=torch.bfloat16, device="cuda")
    table = ops.precompute_freqs_real_2d(32, 2, 8, 1e4).flatten(0, 1).cuda()
    rotated = ops.apply_rotary_emb_vit(query, key, table)
    assert check_rope(query, key, *rotated, grids=[(2, 8)]).verdict == "rounding"
    assert check_rope(query, key, *rotated, grids=[(8, 2)]).causes == ("rope_grid",)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_kernels_are_within_rounding_and_a_small_fault_is_not(backend, dtype):
    inputs = on_gpu(qkv(dtype, rows=1500, heads=8, size=128, gain=1.7))
    with sdpa_kernel(getattr(SDPBackend, backend)):
        sound = F.scaled_dot_product_attention(*inputs, is_causal=True)
        faulty = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=1.02 * 128**-0.5)
    assert check_attention(*inputs, sound, is_causal=True).verdict == "rounding"
    assert check_attention(*inputs, faulty, is_causal=True).causes == ("scale",)


def test_tensor_cores_stay_within_the_tf32_budget(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    query, key, value = inputs = on_gpu(qkv(torch.float32, rows=512, size=64, gain=1.7))
    output = (query @ key.mT / 8).softmax(dim=-1) @ value
    assert check_attention(*inputs, output).verdict == "bug"
    assert check_attention(*inputs, output, dtype="tf32").verdict == "rounding"
