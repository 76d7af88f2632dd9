"""A trace's passes over the whole model, as `vllm-toy report` reads and shows them."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

from tests.support.traces import toy, toy_json
from tests.trace import passes
from tests.trace.launches import launch
from tests.trace.passes import add_pass, failure, with_parts
from vllm_toy import load_trace
from vllm_toy.oracle.finding import Verdict
from vllm_toy.plugin import metrics
from vllm_toy.results.summary import summarise
from vllm_toy.trace.parts import PARTS, PASSES, PartList
from vllm_toy.trace.schema import STATUS, Status


def scope(report):
    return "\n".join([report["covered"], *report["left_out"]])


@pytest.mark.parametrize(
    ("method", "words"),
    [("by_part", "part by part"), ("by_path", "by a token's path"), ("later", "method 'later'")],
)
def test_a_pass_says_what_it_covered(tmp_path, method, words):
    with_parts(tmp_path, method=method, notes=("Towers are left out.",))
    code, report = toy_json("report", tmp_path)
    assert (code, len(report["layers"]), report["missing"]) == (0, 4, [])
    assert f"{words}: 14 of 14 parts, on 6 tokens" in report["covered"]
    assert report["left_out"] == ["Towers are left out."]
    assert [part["name"] for part in report["parts"]] == [part.name for part in passes.PARTS]
    expected = {"kind": "mlp", "checks": 3, "rows": 6, "verdict": "rounding", "causes": []}
    assert report["parts"][3].items() >= expected.items()


def test_attention_only_is_said_with_its_reason(tmp_path):
    (recorder,) = launch(tmp_path)
    recorder.writer.write_parts(PartList(unchecked="the weights are dummies"))
    old = Path(__file__).parent / "version_1"
    for trace, reason in ((tmp_path, "the weights are dummies"), (old, "checks attention alone")):
        report = toy_json("report", trace)[1]
        assert report["parts"] == []
        assert "Attention only" in report["covered"]
        assert reason in report["covered"]
    assert "Only attention was checked" in toy("report", tmp_path)[1].splitlines()[-1]


def test_a_parts_bug_fails_the_run_and_the_first_is_named(tmp_path):
    coarse = failure("embed", Verdict.PRECISION_LOSS, "coarser_dtype")
    with_parts(tmp_path / "t", [failure("logits", cause="offset"), failure("layers.2.mlp"), coarse])
    code, out, _ = toy("report", tmp_path / "t", "--junit", tmp_path / "out.xml")
    assert code == 1
    assert "The first wrong part is layers.2.mlp (gain); in all, 2 of 14" in out.splitlines()[-1]
    assert "Cause: the output is 1.05 times" in out
    cases = ElementTree.parse(tmp_path / "out.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == ["part layers.2.mlp", "part logits", "verdict"]
    report = toy_json("report", tmp_path / "t")[1]
    assert report["whole_model"]["first"] == "layers.2.mlp"
    assert {layer["verdict"] for layer in report["layers"]} == {"rounding"}


def test_a_part_that_shares_anothers_error_is_not_cleared(tmp_path):
    recorder = with_parts(tmp_path, method="by_path")
    add_pass(recorder, [failure("layers.0.mlp")], over=["layers.1.norm"])
    parts = {part["name"]: part for part in toy_json("report", tmp_path)[1]["parts"]}
    assert (parts["layers.1.norm"]["checks"], parts["layers.1.norm"]["budget_ratio"]) == (3, 0.25)
    assert parts["layers.2.norm"]["checks"] == 4


def test_coverage_is_that_of_the_attention_layers(tmp_path):
    with_parts(tmp_path, only=[])
    assert toy("report", tmp_path)[0] == 3
    assert toy("report", tmp_path, "--min-coverage", 0)[0] == 0


@pytest.mark.parametrize("lost", [PASSES, PARTS, STATUS])
def test_a_bug_outlives_any_one_file_and_the_loss_is_named(tmp_path, lost):
    (with_parts(tmp_path, [failure("layers.2.mlp")]).writer.path / lost).unlink()
    code, report = toy_json("report", tmp_path)
    assert (code, len(report["missing"])) == (1, 1)
    assert ("layers.2.mlp" in report["summary"]) == (lost != PASSES)


def test_a_bug_that_a_full_disk_kept_out_fails_the_run(tmp_path, monkeypatch):
    recorder = with_parts(tmp_path)
    monkeypatch.setattr(recorder.writer, "has_room", lambda *_: False)
    add_pass(recorder, [failure("logits")])
    code, report = toy_json("report", tmp_path)
    assert (code, report["missing"]) == (1, [])
    assert "lost to the size cap or a disk error: 1" in scope(report)
    assert toy("report", tmp_path, "--request", "one", "--min-coverage", 0)[0] == 3


def test_counters_that_lag_are_no_gap(tmp_path):
    recorder = with_parts(tmp_path, [failure("logits")])
    passes.add_rows(recorder, [1, 2])
    add_pass(recorder, skipped={"router_tie": 1})
    recorder.writer.write_status(Status())
    code, report = toy_json("report", tmp_path)
    assert (code, report["missing"], report["whole_model"]["skipped"]) == (1, [], {"router_tie": 1})


def test_parts_that_are_listed_after_the_trace_was_opened_are_read(tmp_path):
    (recorder,) = launch(tmp_path)
    recorder.writer.write_parts(PartList())
    trace = load_trace(tmp_path)
    recorder.writer.write_parts(PartList("by_part", passes.PARTS))
    add_pass(recorder)
    summary = summarise(trace)
    assert (summary.whole_model.parts_checked, summary.gaps) == (14, [])


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    recorder = with_parts(tmp_path_factory.mktemp("wrong"), [failure("logits")], only=[0])
    return recorder.writer.path


@settings(max_examples=30)
@given(st.sampled_from([PASSES, PARTS]), st.floats(0, 1), st.binary(max_size=3), st.booleans())
def test_damage_never_passes_and_is_named(wrong, name, where, junk, keeps_tail):
    whole = (wrong / name).read_bytes()
    cut = int(where * len(whole))
    (wrong / name).write_bytes(whole[:cut] + junk + (whole[cut + 1 :] if keeps_tail else b""))
    try:
        code, _, err = toy("report", wrong, "--min-coverage", 0)
    finally:
        (wrong / name).write_bytes(whole)
    assert code == 1 or (code == 2 and f"{name} is damaged" in err)


def test_restarts_ranks_and_copies(tmp_path):
    with_parts(tmp_path / "a", ranks=2)
    later = with_parts(tmp_path / "a", method="by_path")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    add_pass(later)
    report = toy_json("report", tmp_path)[1]
    assert {part["checks"] for part in report["parts"]} == {7}
    assert "part by part and by a token's path" in report["covered"]
    assert "was not checked" not in scope(report)
    with (tmp_path / "b" / later.writer.path.name / PASSES).open("a") as file:
        file.write('{"tokens":[],"ratios":[],"a_later_field":1}\n{"tok')
    report = toy_json("report", tmp_path)[1]
    assert "both are used" in scope(report)
    assert "the end of the last record" in report["missing"][0]


def test_whatever_was_skipped_is_counted_with_its_reason(tmp_path):
    (recorder,) = launch(tmp_path)
    recorder.writer.write_parts(PartList("by_part", passes.PARTS))
    status = recorder.status
    status.part_skipped = {"lora": 5, "a_later_reason": 2}
    status.asked = {"accepted": 9, "over_rate": 3}
    status.paused = 1
    status.paused_steps = 40
    add_pass(recorder, unjudged=["logits"], skipped={"no_token": 1})
    code, report = toy_json("report", tmp_path)
    assert (code, report["parts"][0]["rows"], report["parts"][-1]["verdict"]) == (0, 1, "unchecked")
    assert "13 of the model's 14 parts, on 1 token. Shadow mode is paused" in report["summary"]
    expected = ["for them: 5", "a_later_reason: 2", "tokens: 1", "allows: 3", "paused: 40"]
    assert [words for words in expected if words not in scope(report)] == []


def test_the_whole_model_has_series_of_its_own(monkeypatch):
    worker = Status({"rounding": 2}, part_verdicts={"bug": 1}, part_causes={"gain": 1})
    worker.part_tokens, worker.references, worker.paused = 7, 1, 1
    worker.references_wanted = worker.references_lost = 1
    worker.part_skipped, worker.asked = {"lora": 3}, {"over_rate": 4}
    middleware = metrics.MetricsMiddleware(None)
    monkeypatch.setattr(middleware, "_status", Status.total([worker, worker]))
    registry = CollectorRegistry()
    registry.register(middleware)
    lines = generate_latest(registry).decode().splitlines()
    values = dict(line.removeprefix("vllm_toy_shadow_").rsplit(" ", 1) for line in lines)
    assert {name: float(x) for name, x in values.items() if name[0] != "#" and float(x)} == {
        'checks_total{verdict="rounding"}': 4,
        'part_checks_total{verdict="bug"}': 2,
        'part_causes_total{cause="gain"}': 2,
        "part_tokens_total": 14,
        'part_skipped_total{reason="lora"}': 6,
        "references": 2,
        "references_wanted": 2,
        "references_lost": 2,
        'asked_total{outcome="over_rate"}': 8,
        "paused_workers": 2,
    }
