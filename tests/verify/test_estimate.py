"""What `verify` expects a run to cost, what it refuses, and the cores that it takes."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vllm_toy
from tests.support.traces import toy
from tests.verify.engines import SHORT, engine
from tests.verify.stored_fixture import write_checkpoint
from tests.verify.test_command import SMALL
from tests.verify.test_stored import FIXTURE
from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import Formats, Source
from vllm_toy.trace.engine_runs import open_recording
from vllm_toy.verification import forecast, machine
from vllm_toy.verification.estimate import ModelSize, RequestSize, estimate

LLAMA_8B = ModelSize(32, 4096, 4096, 1024, 128256, 7 * 10**9, 7 * 10**9, 10**9)
CPU = torch.device("cpu")
requests = st.lists(st.builds(RequestSize, st.integers(1, 200_000), st.integers(1, 99)), max_size=9)


def disk_with(free):
    return mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(total=1, free=free))


@given(requests, requests, st.booleans())
def test_more_requests_cost_more_and_a_refusal_needs_less_than_the_estimate(some, more, is_eager):
    less, cost = (estimate(LLAMA_8B, x, is_eager, 1e12) for x in (some, some + more))
    assert less.seconds <= cost.seconds
    assert less.least_memory <= less.memory <= cost.memory
    assert less.least_disk <= less.disk <= cost.disk


def test_a_long_context_costs_a_small_share_and_many_prompts_no_more_memory():
    long = [RequestSize(32768, 8)]
    sampled = estimate(LLAMA_8B, long, True, 1e12)
    whole = estimate(replace(LLAMA_8B, whole_up_to=10**6), long, True, 1e12)
    assert (sampled.seconds < whole.seconds / 10, sampled.disk < whole.disk / 10) == (True, True)
    few, many = (estimate(LLAMA_8B, [RequestSize(256, 8)] * n, True, 1e12) for n in (10, 100))
    assert few.memory == many.memory


def test_the_expected_disk_is_about_what_real_engines_wrote(tmp_path):
    checkpoint = Checkpoint(Source(str(write_checkpoint(tmp_path))))
    size = forecast.size_of(ReferenceModel(checkpoint, Formats("bfloat16")), has_path=True)
    for (run, folder), is_eager in zip(open_recording(FIXTURE).runs, (False, True), strict=True):
        sizes = [RequestSize(len(x.prompt), len(x.generated)) for x in run.answers]
        cost = estimate(size, sizes, is_eager, 1e9)
        assert (folder / "rows").stat().st_size == pytest.approx(cost.disk, rel=0.25)


def test_a_reference_that_cannot_fit_is_refused_before_judging(tmp_path):
    with mock.patch.object(machine, "free_memory", return_value=1000):
        code, out, err = toy("verify", write_checkpoint(tmp_path), "--recorded", FIXTURE)
    assert (code, out, err.count("\n"), "--reference-device" in err) == (2, "", 1, True)


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
def test_a_full_disk_is_refused_before_the_engine_starts(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with disk_with(1000):
        code, _, err = toy("verify", checkpoint("qwen3"), *SMALL, "--record", tmp_path / "run")
    assert (code, "point --record at a larger disk" in err.splitlines()[-1]) == (2, True)
    [log] = tmp_path.glob("**/*.log")
    assert ("non-default args" in log.read_text(), (tmp_path / "run").exists()) == (False, False)


@pytest.mark.engine
def test_the_function_refuses_before_it_asks_and_judges_on_all_cores(checkpoint, monkeypatch):
    monkeypatch.setattr(machine, "_USERS_THREADS", "3")
    before = torch.get_num_threads()
    seen = []
    run_apart = ReferenceModel.run_apart

    def noting_threads(*args, **kwargs):
        seen.append(torch.get_num_threads())
        return run_apart(*args, **kwargs)

    with engine(checkpoint("qwen3")) as llm:
        with mock.patch.object(llm, "enqueue", side_effect=AssertionError) as enqueue:
            with disk_with(1000), pytest.raises(UnsupportedError, match="TMPDIR"):
                vllm_toy.verify(llm, SHORT)
            no_memory = mock.patch.object(forecast, "free_memory", return_value=1000)
            with no_memory, pytest.raises(UnsupportedError, match="of memory"):
                vllm_toy.verify(llm, SHORT)
            with pytest.raises(InputError, match="cuda:99"):
                vllm_toy.verify(llm, reference_device="cuda:99")
        assert not enqueue.called
        with mock.patch.object(ReferenceModel, "run_apart", noting_threads):
            found = vllm_toy.verify(llm, [], context=30)
    assert (found.verdict, [x.prompt_length for x in found.requests]) == ("rounding", [30])
    assert (set(seen), torch.get_num_threads()) == ({3}, before)


VERSION_2 = {
    "cgroup": "0::/pod/box\n",
    "pod/box/memory.max": "max\n",
    "pod/box/cpu.max": "max 100000\n",
    "pod/memory.max": "5000\n",
    "pod/memory.current": "4000\n",
    "pod/memory.stat": "anon 3700\nactive_file 100\ninactive_file 200\n",
    "pod/cpu.max": "250000 100000\n",
}
# Inside a container, the process's own cgroup is the root.
VERSION_1 = {
    "cgroup": "4:memory:/docker/box\n2:cpu,cpuacct:/docker/box\n",
    "memory/memory.limit_in_bytes": "5000\n",
    "memory/memory.usage_in_bytes": "4000\n",
    "memory/memory.stat": "inactive_file 9\ntotal_active_file 100\ntotal_inactive_file 200\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "memory", "cores"), [(VERSION_2, 1300, 3), (VERSION_1, 1300, 3), ({}, 10**6, 64)]
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files, memory, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_USERS_THREADS", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As vLLM sets it.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    assert (machine.free_memory(CPU), machine.num_threads()) == (memory, cores)


@pytest.mark.cuda
def test_a_gpu_is_measured_in_another_process():
    capacity = machine.capacity_of(torch.device("cuda"))
    assert 0 < capacity.free_memory < torch.cuda.mem_get_info()[1]
    assert 0 < capacity.flops < 1e16
