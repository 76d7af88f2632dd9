"""The programs that the docs offer."""

import re
import subprocess
import sys

import pytest

from tests.support.engines import ROOT
from tests.support.manual import examples
from tests.support.traces import toy_json
from vllm_toy.verification.traits import Trait


def test_the_offline_example(checkpoint):
    command = [sys.executable, ROOT / "scripts/offline_example.py", checkpoint("mistral")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Verdicts: rounding\n" in result.stdout
    assert re.search(r"attends: \[0\.", result.stdout)


def test_verify_with_no_flags(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, report = toy_json("verify", checkpoint("qwen3"))
    assert (code, report["verdict"], report["reach"]["widest_batch"]) == (0, "rounding", 256)
    assert {"tokenizer", "sampler", "detokenizer"} <= {part["name"] for part in report["parts"]}
    assert not {Trait.CHUNKING, Trait.PREEMPTION} & {gap["what"] for gap in report["unchecked"]}


@pytest.mark.thorough
def test_the_verify_example(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (example,) = examples("verify.md")
    example.check(tmp_path)


def test_the_demo_answers_and_catches_its_planted_faults(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, demo = toy_json("demo")
    assert (code, demo["caught"], "house" in demo["answer"]) == (0, True, True)
    assert [demo[name]["verdict"] for name in ("smolvlm", "pixtral", "planted")] == [
        "rounding",
        "rounding",
        "bug",
    ]
    assert demo["verified"]["first"] == "model.text_model.layers.11.mlp"
