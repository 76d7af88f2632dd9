"""The CUDA back end: what a CPU can show, and the rest on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from vllm_toy import check_attention, ops
from vllm_toy.ops import cuda


def without_gpu(job, **variables):
    command = [sys.executable, "-m", "tests.ops.triton_without_gpu", job]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_kernel_is_within_rounding_in_the_interpreter():
    assert without_gpu("interpret", TRITON_INTERPRET="1") == ["rounding"] * 24


def test_the_kernel_compiles_for_a100_and_h100(tmp_path):
    assert without_gpu("compile", TRITON_CACHE_DIR=str(tmp_path)) == ["sm_80"] * 8 + ["sm_90"] * 8


def test_torchs_variable_length_kernel_accepts_our_call(monkeypatch):
    """Fake CUDA tensors go through the op's own schema and shape rules."""
    from torch._subclasses import FakeTensorMode

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    kernel = cuda._flash_kernel.__wrapped__(torch.device("cuda"), 104, inside_vllm=False)
    with FakeTensorMode():
        x = torch.empty(16, 2, 104, dtype=torch.bfloat16, device="meta")
        assert (
            kernel(x, x, x, torch.empty(3, dtype=torch.int32, device="meta"), 10, None).shape
            == x.shape
        )


@pytest.mark.parametrize(
    ("dtype", "calls"), [(torch.bfloat16, [([0, 6, 16], 10)]), (torch.float32, [])]
)
def test_all_images_share_one_flash_call_if_the_dtype_allows(monkeypatch, dtype, calls):
    seen = []

    def flash(query, key, value, offsets, longest, scale):
        seen.append((offsets.tolist(), longest))
        return ops.packed_attention(query, key, value, offsets.diff().tolist(), scale)

    monkeypatch.setattr(cuda, "_flash_kernel", lambda *args: flash)
    query, key, value = torch.randn(16, 3, 2, 64).to(dtype).unbind(1)
    output = cuda.attend(query, key, value, [6, 10], None)
    assert seen == calls
    assert (
        check_attention(query, key, value, output, seq_lens=[6, 10], layout="NHD").verdict
        == "rounding"
    )


@pytest.mark.cuda
def test_a_layer_is_one_rotation_launch_and_never_waits_for_the_gpu():
    query, key, value = torch.randn(600, 3, 16, 64, dtype=torch.bfloat16, device="cuda").unbind(1)
    table = ops.precompute_freqs_real_2d(64, 20, 30, 1e4).flatten(0, 1).cuda()
    ops.apply_rotary_emb_vit(query, key, table)  # Compiles.
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rotated = ops.apply_rotary_emb_vit(query, key, table)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == [
        "rotate_kernel"
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = ops.packed_attention(
            *ops.apply_rotary_emb_vit(query, key, table), value, [200, 400]
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (
        check_attention(*rotated, value, output, seq_lens=[200, 400], layout="NHD").verdict
        == "rounding"
    )
