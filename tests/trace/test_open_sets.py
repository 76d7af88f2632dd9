"""Traces that hold ops, kinds of layer and phases which this release does not write."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.traces import toy, toy_json
from vllm_toy import html_report, load_trace
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.oracle.registry import OPS, OpEntry
from vllm_toy.trace.schema import RECORDS, Layer, Manifest, Record, plain
from vllm_toy.trace.writer import TraceWriter

STORED = Path(__file__).with_name("version_1")
LAYERS = (Layer("first", "decoder", 0, 1), Layer("second", "decoder", 1, 1))


def record(op, verdict="rounding", layer="first", phase="prefill", **more):
    finding = Finding(Verdict(verdict), worst=Location(0, 0, 7), rows=1, head_ratios=(0.5,))
    return plain(Record(layer, "decoder", op, phase, finding, **more))


def in_our_shape(verdict):
    return record("logits", verdict, "second")


def in_another_shape(verdict):
    finding = {"verdict": verdict, "worst": {"token": 3}, "rows": "all"}
    return {"stage": "logits", "layer": "lm_head", "phase": 2, "finding": finding}


either_shape = pytest.mark.parametrize("unknown", [in_our_shape, in_another_shape])


def append(run, *records):
    with (run / RECORDS).open("a") as file:
        file.writelines(json.dumps(each) + "\n" for each in records)


def write(folder, *records, layers=LAYERS):
    run = TraceWriter(folder, Manifest("model", "cpu", "float32", layers), 2**20).path
    append(run, *records)
    return run


@either_shape
def test_an_unknown_op_is_listed_and_covers_nothing(tmp_path, unknown):
    run = write(tmp_path, unknown("rounding"), record("attention"), unknown("rounding"))
    code, report = toy_json("report", run)
    assert code == 0
    assert report["checks"] == 1
    assert [layer["heads_checked"] for layer in report["layers"]] == [1, 0]
    assert [(op["op"], op["records"]) for op in report["not_understood"]] == [("logits", 2)]
    assert "'logits', which is not understood: 2" in toy("report", run)[1]
    assert "logits&#39;, which is not understood: 2" in html_report(run).html
    verdicts = [finding.verdict for finding in load_trace(run).findings]
    assert verdicts == ["unchecked", "rounding", "unchecked"]


@either_shape
@pytest.mark.parametrize("verdict", ["rounding", "precision_loss"])
def test_an_unknown_op_alone_is_no_pass(tmp_path, unknown, verdict):
    assert toy("report", write(tmp_path, unknown(verdict)))[0] == 3


@either_shape
@pytest.mark.parametrize("verdict", ["bug", "precision_loss"])
def test_its_failure_fails_the_run(tmp_path, unknown, verdict):
    run = write(tmp_path, record("attention"), unknown(verdict))
    code, report = toy_json("report", run, "--fail-on", verdict)
    assert code == 1
    assert report["verdict"] == verdict
    assert report["not_understood"][0]["failures"] == {verdict: 1}
    assert "in the op 'logits', which is not understood." in toy("report", run)[1]
    assert load_trace(run).findings[-1].verdict == verdict


@pytest.mark.parametrize("finding", [None, "bad", [1], {"verdict": "mismatch"}, {"verdict": {}}])
@pytest.mark.parametrize(("known", "code"), [("rounding", 3), ("precision_loss", 3), ("bug", 1)])
def test_a_verdict_that_cannot_be_read_rules_out_a_pass(tmp_path, finding, known, code):
    run = write(tmp_path, {"stage": "logits", "finding": finding}, record("attention", known))
    returned, out, _ = toy("report", run)
    assert returned == code
    assert "1 with no readable verdict" in out


@either_shape
def test_a_diff_keeps_the_rest_and_hides_no_failure(tmp_path, unknown):
    run = shutil.copytree(next(STORED.iterdir()), tmp_path / "run")
    passes = [plain(each) for each in load_trace(run) if not each.failed]
    for file in (run / RECORDS, run / "status.json", *run.glob("*-case.safetensors")):
        file.unlink()
    append(run, *passes, unknown("rounding"))
    code, diff = toy_json("diff", run, run)
    assert code == 0
    assert diff["not_understood"][0]["op"] == "logits"
    append(run, unknown("bug"))
    code, diff = toy_json("diff", run, run)
    assert code == 1
    assert diff["summary"].startswith("A bug in the op 'logits'")


@pytest.mark.parametrize(
    "damaged",
    [
        {**in_another_shape("rounding"), "stage": "attention"},
        {**in_our_shape("rounding"), "stage": 3},
        record("attention", layer="lm_head"),
        {"layer": "first"},
        ["logits"],
    ],
)
def test_other_lines_that_do_not_decode_are_damage(tmp_path, damaged):
    code, _, err = toy("report", write(tmp_path, record("attention"), damaged))
    assert code == 2
    assert "damaged at line 2" in err


def test_a_new_kind_of_layer_and_a_new_phase_count(tmp_path):
    check = {**record("attention", layer="ear", phase="listening"), "kind": "audio"}
    run = write(tmp_path, check, layers=(Layer("ear", "audio", 0, 1),))
    code, report = toy_json("report", run, "--html", tmp_path / "page.html")
    assert code == 0
    assert report["layers"][0]["kind"] == "audio"
    assert report["layers"][0]["phases"] == {"listening": 1}


def test_a_registered_op_is_reported_like_our_own(tmp_path, monkeypatch):
    monkeypatch.setitem(OPS, "norm", OpEntry("norm", "RMSNorm", "nowhere:NORM"))
    run = write(tmp_path, record("attention"), record("norm", "bug", case="1-case.safetensors"))
    code, out, _ = toy("report", run)
    assert code == 1
    assert "prefill norm" in out
    assert "first, prefill RMSNorm, head 0, row 7, rank 0 (1 of 2 checks)" in out
    assert f"vllm-toy check {run}/1-case.safetensors" in out
    assert toy_json("report", run)[1]["layers"][0]["checks_by_op"] == {"attention": 1, "norm": 1}
    assert "(prefill; without RoPE, with RMSNorm)" in html_report(run).html
