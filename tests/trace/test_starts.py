"""The newest start earns its pass by itself, and what a worker could not write bars one."""

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.traces import toy, toy_json
from tests.trace import passes, samples
from tests.trace.launches import launch
from vllm_toy.trace.parts import PartList
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import STATUS, Manifest, Plan, Status
from vllm_toy.trace.writer import Priority, TraceWriter

STARTS = {"sound": {}, "idle": {"only": []}, "thin": {"only": [0]}, "bug": {"faults": {3: "scale"}}}


def worker(folder, started, rank=0, checks=True, **fields):
    layers = tuple(samples.LAYERS)
    manifest = Manifest("model", "cpu", "float32", layers, rank, started=started, **fields)
    recorder = Recorder(
        TraceWriter(folder, dataclasses.replace(manifest, keeps_status=True), 2**30)
    )
    for layer in range(len(layers) * checks):
        recorder.add(samples.record(case := samples.case(), layer, request="7-0123abcd"), case)
    recorder.writer.write_status(recorder.status)
    return recorder


@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(STARTS)), min_size=1, max_size=3), st.sampled_from([1, 2]))
def test_any_starts_bug_fails_and_only_the_newest_can_pass(starts, ranks):
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(starts):  # In folders that sort the other way.
            launch(Path(folder, str(9 - number)), ranks=ranks, **STARTS[name])
        code, report = toy_json("report", folder)
    assert code == (1 if "bug" in starts else 0 if starts[-1] == "sound" else 3)
    is_earlier = "bug" in starts and starts[-1] != "bug"
    assert ("from an earlier start" in report["summary"]) == is_earlier
    assert any(x["earlier_start"] for x in report["layers"][3]["failures"]) == is_earlier


def test_an_old_rank_does_not_stand_in_for_a_new_one_where_clocks_differ(tmp_path):
    for started, rank, checks in ((100, 0, True), (200, 0, False), (1, 1, True), (50, 1, True)):
        worker(tmp_path / f"node{rank}", started, rank, checks, settings={"world_size": 2})
    code, report = toy_json("report", tmp_path)
    assert (code, "These ranks have no check: 0." in report["summary"]) == (3, True)


def test_replicas_of_one_start_pass_together(tmp_path):
    worker(tmp_path, 1, start_id="a")
    worker(tmp_path, 2, checks=False, start_id="a")
    assert toy("report", tmp_path)[0] == 0
    worker(tmp_path, 3, checks=False, start_id="b")
    assert toy("report", tmp_path)[0] == toy("report", tmp_path, "--request", 7)[0] == 3


@pytest.mark.parametrize(("year", "code"), [(1969, 0), (2026, 3)])
def test_a_start_that_could_write_no_manifest_counts_if_it_is_the_newest(tmp_path, year, code):
    worker(tmp_path, 1)
    (tmp_path / f"run-{year}0101T000000Z-rank0-abcdefgh").mkdir()
    assert toy("report", tmp_path)[0] == code


def test_a_status_that_an_earlier_start_could_not_write_bars_a_pass(tmp_path):
    first = worker(tmp_path / "a", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "copied_before")
    worker(tmp_path / "a", 2)
    (first.writer.path / f"{STATUS}.part").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        first.writer.write_status(first.status)
    code, report = toy_json("report", tmp_path)
    assert (code, "could not write" in report["missing"][0]) == (3, True)


def test_a_running_worker_that_can_leave_no_sign_bars_a_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_toy.trace.run._PATIENCE_SECONDS", 0.1)
    writer = worker(tmp_path, 1).writer
    writer.hold_lock()
    os.utime(writer.path / STATUS, (5, 5))
    assert toy("report", tmp_path)[0] == 3
    writer.release_lock()
    assert toy("report", tmp_path)[0] == 0


def test_a_lost_reference_bars_a_pass_until_its_server_is_restarted(tmp_path):
    writer = passes.with_parts(tmp_path).writer
    writer.write_parts(PartList("by_part", passes.PARTS, unchecked="it ran out of memory"))
    writer.hold_lock()
    code, report = toy_json("report", tmp_path, "--allow-incomplete", "--min-coverage", 0)
    assert (code, "it ran out of memory" in report["summary"]) == (3, True)
    passes.with_parts(tmp_path)
    assert toy("report", tmp_path)[0] == 3
    writer.release_lock()
    assert toy("report", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("plan", "code"),
    [
        ({"steps": 1}, 0),
        ({"steps": 2}, 3),
        ({"steps": 1, "part_tokens": 1}, 3),
        ({"steps": 1, "first_position": 16}, 3),
        ({"steps": 1, "images": 2, "images_encoded": 1}, 3),
        ({"refusal": "over_rate"}, 3),
    ],
)
def test_a_request_passes_only_with_all_that_was_planned_for_it(tmp_path, plan, code):
    worker(tmp_path, 1).writer.add_plan(Plan("7-0123abcd", **plan), Priority.FAILURE)
    assert (toy("report", tmp_path, "--request", 7)[0], toy("report", tmp_path)[0]) == (code, 0)


@pytest.mark.parametrize("is_starting", [False, True])
def test_a_replica_whose_shadow_mode_failed_to_start_bars_a_pass(tmp_path, is_starting):
    failed = worker(tmp_path, 1, checks=False, start_id="a", is_starting=is_starting).writer
    failed.write_status(Status(errors=int(not is_starting)))
    worker(tmp_path, 2, start_id="a")
    code, report = toy_json("report", tmp_path, "--max-errors", 1)
    assert (code, failed.path.name in report["summary"]) == (3, True)
    worker(tmp_path, 3, start_id="b")
    assert toy("report", tmp_path, "--max-errors", 1)[0] == 0


@pytest.mark.parametrize(("has_served", "code"), [(False, 0), (True, 3)])
def test_a_replica_that_has_served_needs_a_verdict_of_its_own_reference(tmp_path, has_served, code):
    replicas = [worker(tmp_path, 1, start_id="a"), worker(tmp_path, 2, 0, has_served, start_id="a")]
    for replica in replicas:
        replica.writer.write_parts(PartList("by_part", passes.PARTS))
    passes.add_pass(replicas[0])
    assert toy("report", tmp_path)[0] == code
    passes.add_pass(replicas[1])
    assert toy("report", tmp_path)[0] == 0


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize(
    ("left_out", "code", "words"),
    [("lora", 3, "LoRA"), ("no_positions", 0, "M-RoPE"), (None, 3, "none of its tokens")],
)
def test_other_traffic_does_not_decide_on_a_request_without_parts(
    tmp_path, is_busy, left_out, code, words
):
    recorder = worker(tmp_path, 1)
    recorder.writer.write_parts(PartList("by_part", passes.PARTS))
    if left_out:
        recorder.writer.add_plan(Plan("7-0123abcd", steps=1, left_out=left_out), Priority.FAILURE)
    if is_busy:
        passes.add_pass(recorder)
    found, out, _ = toy("report", tmp_path, "--request", 7)
    assert (found, words in out) == (code, True)
