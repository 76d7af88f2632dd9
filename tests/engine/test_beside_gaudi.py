import json
import os
import subprocess
import sys

import pytest

from tests.support import neighbour
from tests.support.traces import toy_json
from vllm_toy.ops.buckets import buckets_up_to


@pytest.mark.parametrize("order", ["first", "last"])
def test_our_pixtral_wins_and_the_neighbour_keeps_the_rest(order, checkpoint, tmp_path):
    neighbour.install(site := tmp_path / "site")
    command = [
        sys.executable,
        "-m",
        neighbour.__name__,
        checkpoint("pixtral"),
        site,
        order,
        tmp_path / "trace",
    ]
    result = subprocess.run(
        command,
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    facts = json.loads((site / "facts.json").read_text())
    assert (
        facts["plugins"].index("03.hpu_custom_models") < facts["plugins"].index("vllm_toy")
    ) == (order == "first")
    assert facts["platform"] == "NeighbourPlatform"
    assert facts["classes"] == ["HPUPixtral", "MistralTower", "HPURMSNorm"]
    assert facts["warmed"] == buckets_up_to(4096)
    assert "Warming up Pixtral's buckets" in result.stderr
    code, report = toy_json("report", tmp_path / "trace")
    assert (code, report["verdict"], report["errors"]) == (0, "rounding", 0)
    # Three padded images, then a prefill and a decode step, each with a RoPE check. No warm-up.
    assert [layer["checks"] for layer in report["layers"]] == [6, 6, 6, 4, 4]
