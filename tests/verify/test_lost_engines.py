"""An engine that dies or stalls, and a command that is stopped."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from tests.support.traces import toy_json
from tests.verify.test_command import SMALL
from vllm_toy.verification.scratch import scratch_folder

# Holds a recording until it is stopped.
RECORDING = """
import sys
from vllm_toy.verification.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "rows").write_text("secret")
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def verify_with(model, fault):
    flags = [*SMALL, "--worker-extension-cls", f"tests.verify.planted.{fault}"]
    flags += ["--timeout", 15] if fault == "Hangs" else []
    return toy_json("verify", model, *flags)


def loss_in(report):
    [gap] = [gap for gap in report["unchecked"] if gap["what"] == "the rest of the workload"]
    assert "while it ran 'batched, " in gap["why"]
    return gap["why"]


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
@pytest.mark.parametrize(("fault", "words"), [("Segfaults", "died"), ("Hangs", "stalled")])
def test_the_answers_before_the_loss_are_judged_and_earn_no_pass(checkpoint, fault, words):
    code, report = verify_with(checkpoint("qwen3"), fault)
    assert (code, words in loss_in(report), words in report["summary"]) == (3, True, True)
    assert [request["verdict"] for request in report["requests"]] == ["rounding"] * 5
    assert {part["verdict"] for part in report["parts"]} == {"rounding"}


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
def test_a_bug_before_the_loss_is_named(checkpoint):
    code, report = verify_with(checkpoint("qwen3"), "WrongThenRaises")
    assert (code, report["first"], "died" in loss_in(report)) == (1, "model.layers.0.mlp", True)


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
@pytest.mark.parametrize(
    ("fault", "words"),
    [("Segfaults", "Segmentation"), pytest.param("Hangs", "stalled", marks=pytest.mark.thorough)],
)
def test_an_engine_that_takes_its_process_along(checkpoint, fault, words, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code, report = verify_with(checkpoint("qwen3"), fault)
    assert (code, words in loss_in(report)) == (3, True)
    assert not list(tmp_path.glob("vllm-toy-scratch*"))


def recording_process(tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-c", RECORDING],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return process, process.stdout.readline().strip()


def test_sigterm_removes_a_scripts_recording(tmp_path):
    process, folder = recording_process(tmp_path)
    with process:
        assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
        process.terminate()
        assert (process.wait(), os.listdir(tmp_path)) == (-signal.SIGTERM, [])


def test_the_next_run_clears_a_killed_runs_recording_and_no_other(tmp_path):
    running, kept = recording_process(tmp_path)
    killed, left = recording_process(tmp_path)
    with running, killed:
        killed.kill()
        killed.wait()
        assert os.path.exists(left)
        with scratch_folder():
            assert (os.path.exists(left), os.path.exists(f"{kept}/rows")) == (False, True)
    assert os.listdir(tmp_path) == []
