"""The gather that graphs hold. It needs no vLLM."""

import os
import subprocess
import sys

import pytest
import torch

from tests.ops.gather_cases import ROOM, WIDTHS, assert_gathers, call_tensors
from vllm_toy.ops.gather import Gather, copy_with_torch


def on_the_cpu():
    return Gather(ROOM, WIDTHS, torch.bfloat16, torch.device("cpu"), copy_with_torch)


def without_gpu(job, **variables):
    command = [sys.executable, "-m", "tests.ops.gather_cases", job]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_torchs_ops_copy_the_chosen_tokens():
    assert_gathers(on_the_cpu(), torch.bfloat16)


def test_tritons_kernel_does_so_in_the_interpreter():
    assert without_gpu("interpret", TRITON_INTERPRET="1") == ["float32", "float16"]


def test_tritons_kernel_compiles_for_a100_and_h100(tmp_path):
    assert without_gpu("compile", TRITON_CACHE_DIR=str(tmp_path)) == ["sm_80", "sm_90", "sm_90"]


def test_a_slice_is_kept_whole_or_not_at_all_and_overlaps_take_no_room():
    gather = on_the_cpu()
    gather.select([slice(10, 15), slice(20, 24), slice(12, 17), slice(0, 10**9), slice(30, 31)])
    assert gather.rows(slice(10, 17)) == slice(0, 7)
    assert gather.rows(slice(30, 31)) == slice(7, 8)
    for left_out in (slice(20, 24), slice(20, 21), slice(16, 31), slice(9, 11)):
        assert gather.rows(left_out) is None


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["triton", "torch"])
def test_a_real_cuda_graph_follows_the_index_and_nothing_waits(kernel):
    from vllm_toy.integration.copies import fence, to_host
    from vllm_toy.ops.triton_kernels import copy_with_triton

    device = torch.device("cuda")
    copy = copy_with_triton if kernel == "triton" else copy_with_torch
    gather = Gather(ROOM, WIDTHS, torch.bfloat16, device, copy)
    tensors = call_tensors(16, torch.bfloat16, device)

    def call():
        gather.take_inputs(*tensors[:3])
        gather.take_output(tensors[3])

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    pairs = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in (slice(0, 1), slice(9, 16), slice(3, 5)):
            buffers = (gather.query, gather.key, gather.value, gather.output)
            for x in tensors:
                x.normal_()
            gather.select([tokens, slice(99, 100)])  # The second lies beyond the call.
            graph.replay()
            for x, buffer in zip(tensors, buffers, strict=True):
                pairs.append((to_host(buffer[gather.rows(tokens)]), to_host(x[tokens])))
        wait = fence(device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    wait()
    assert all(torch.equal(got, expected) for got, expected in pairs)
