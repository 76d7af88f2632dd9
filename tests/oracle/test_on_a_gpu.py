"""The reference follows its tensors to a GPU, and judges that GPU's own kernels."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from tests.oracle.paged import offsets, paged_call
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


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (63, 0), (40, 9)])
def test_variable_length_attention_with_its_own_arguments(window):
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    query_lens = [1, 130, 77, 300]
    key_lens = [517, 130, 900, 301]
    query = torch.randn(sum(query_lens), 8, 64, dtype=torch.bfloat16, device="cuda") * 1.7
    key, value = torch.randn(2, sum(key_lens), 8, 64, dtype=torch.bfloat16, device="cuda")
    cu_q = offsets(query_lens).cuda()
    cu_k = offsets(key_lens).cuda()
    spec = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "window": window}

    def kernel(cu_k):
        options = {"window_size": window, "return_aux": AuxRequest(lse=True)}
        return varlen_attn(query, key, value, cu_q, cu_k, 300, 901, **options)

    output, lse = kernel(cu_k)
    assert check_attention(query, key, value, output, lse=lse, **spec).verdict == "rounding"
    output, _ = kernel(offsets([517, 130, 901, 300]).cuda())
    finding = check_attention(query, key, value, output, **spec)
    assert finding.verdict == "bug"
    assert finding.worst.row >= 131


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_flex_attention_with_its_own_arguments(dtype):
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    inputs = on_gpu(qkv(dtype, rows=1000, heads=8, kv_heads=2, size=64, gain=1.7))
    documents = (torch.arange(1000) // 400).cuda()
    slopes = torch.logspace(-1, -8, 8, base=2).cuda()

    def own_document(b, h, q, k):
        return (q >= k) & (documents[q] == documents[k])

    def alibi(score, b, h, q, k):
        return score + slopes[h] * (k - q)

    mask = create_block_mask(own_document, None, None, 1000, 1000, "cuda")
    output, aux = torch.compile(flex_attention, dynamic=False)(
        *inputs, alibi, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    for mask_mod in (own_document, mask):
        finding = check_attention(*inputs, output, mask_mod=mask_mod, score_mod=alibi, lse=aux.lse)
        assert finding.verdict == "rounding"
    assert check_attention(*inputs, output, mask_mod=mask).verdict == "bug"


def test_a_paged_float8_cache_on_the_gpu():
    call = paged_call([1, 7], [100, 40])
    key, value = (x.to(torch.float8_e4m3fn) for x in (call.key, call.value))
    output = replace(call, key=key.float() / 4, value=value.float() / 2).output(is_causal=True)
    tensors = on_gpu([call.query, key, value, output])
    spec = {name: x.cuda() for name, x in call.spec.items()} | {"is_causal": True}
    assert check_attention(*tensors, **spec, k_scale=0.25, v_scale=0.5).verdict == "rounding"
    assert check_attention(*tensors, **spec, k_scale=0.25, v_scale=0.6).verdict == "bug"
