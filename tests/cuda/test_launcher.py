"""`scripts/cuda_bed.sh`, as a user meets it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.engines import TRITON_BFLOAT16, on_the_bed
from tests.cuda.expect import logprob_error, tolerance

OFFLINE = Path(__file__).parent / "programs" / "offline.py"
HAS_THE_BED = """
from importlib.metadata import entry_points
print("cuda_bed" in entry_points(group="vllm.platform_plugins").names)
"""


def test_without_a_command_it_prints_its_usage():
    done = on_the_bed()
    assert done.returncode == 2
    assert done.stderr.startswith("Usage:")


def test_the_command_runs_in_the_callers_directory_and_its_exit_code_comes_back(tmp_path):
    done = on_the_bed("sh", "-c", "pwd; exit 7", cwd=tmp_path)
    assert done.returncode == 7
    assert done.stdout == f"{tmp_path}\n"


def test_the_command_takes_over_the_process():
    assert on_the_bed("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_only_commands_on_the_bed_see_it():
    assert on_the_bed("python", "-c", HAS_THE_BED).stdout == "True\n"
    assert subprocess.check_output([sys.executable, "-c", HAS_THE_BED], text=True) == "False\n"


@pytest.mark.thorough
def test_a_plain_script_generates_in_a_spawned_engine(checkpoint, tmp_path):
    model = checkpoint("mistral")
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_PLUGINS": "vllm_toy"}
    done = on_the_bed("python", OFFLINE, model, cwd=tmp_path, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    # The engine was configured for compilation, as on a GPU.
    assert "runs with cudagraph_mode FULL_DECODE_ONLY instead" in done.stdout
    assert "cudagraph_mode FULL_AND_PIECEWISE" in done.stdout
    choice = json.loads(done.stdout.splitlines()[-1])
    assert logprob_error(model, [choice]) < tolerance(TRITON_BFLOAT16)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER"])
def test_back_ends_that_need_a_gpu_are_refused(checkpoint, backend):
    script = "import sys, vllm; vllm.LLM(sys.argv[1], attention_backend=sys.argv[2])"
    done = on_the_bed("python", "-c", script, checkpoint("mistral"), backend)
    assert done.returncode == 1
    assert f"The CUDA bed cannot run {backend}" in done.stdout + done.stderr
