"""What release 5477031 stored opens whole, with the figures that it reported itself.

The trace and the part's case are SmolLM2's, with one MLP 2% too large.
"""

from pathlib import Path

from tests.support.traces import toy_json
from vllm_toy import load_trace

STORED = Path(__file__).with_name("version_2")


def test_a_trace_with_parts():
    code, report = toy_json("report", STORED / "trace")
    wrong = {x["name"]: x["causes"] for x in report["parts"] if x["verdict"] != "rounding"}
    assert (code, wrong, report["missing"]) == (1, {"model.layers.1.mlp": ["gain"]}, [])
    assert (len(report["layers"]), len(report["parts"])) == (30, 153)
    assert (report["checks"], report["rows"]) == (240, 10800)
    assert report["whole_model"]["tokens"] == 20
    assert len(load_trace(STORED / "trace").findings) == 240


def test_a_parts_case():
    code, finding = toy_json("check", STORED / "part.safetensors")
    assert (code, finding["causes"], round(finding["relative_error"], 4)) == (1, ["gain"], 0.0203)


def test_a_paged_case():
    code, finding = toy_json("check", STORED / "paged.safetensors")
    assert (code, finding["causes"], finding["rows"]) == (1, ["scale"], 24)
