"""vLLM's Triton paged attention, checked from its own arguments."""

import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def findings():
    command = [ROOT / "scripts/cuda_bed.sh", "python", "-m", "tests.cuda.paged_kernels"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["mixed", "features", "alibi", "float8"])
def test_the_kernel_is_within_rounding(findings, name):
    assert findings[name]["verdict"] == "rounding", findings[name]["text"]
    assert "Not exercised" not in findings[name]["text"]


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("window", "window_off_by_one", "the window is 9, not 8"),
        ("length", "wrong_keys", "the length of sequence 1 is 16, not 17"),
        ("block", "wrong_keys", "sequence 0 reads block"),
        ("scales", "kv_scale", "the scales are ignored"),
    ],
)
def test_a_wrong_argument_is_named(findings, name, cause, words):
    finding = findings[name]
    assert finding["causes"][0] == cause, finding["text"]
    assert words in finding["text"]
