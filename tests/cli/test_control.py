"""`vllm-toy control`, against runs whose workers are played by the test."""

import dataclasses
import threading
import time

import pytest

from tests.support.traces import toy, toy_json
from vllm_toy.settings import Settings
from vllm_toy.trace.control import CONTROL, read_control
from vllm_toy.trace.schema import Manifest, Status
from vllm_toy.trace.writer import TraceWriter

AT_ONCE = ("--wait", 0)


def start(folder, ranks=1, ahead=0.0, **settings):
    stated = {**Settings(**settings).to_dict(), "world_size": ranks}
    return [
        TraceWriter(
            folder,
            Manifest("model", "cpu", "float32", (), rank, {}, stated, time.time() + ahead),
            2**20,
        )
        for rank in range(ranks)
    ]


def acknowledge(*writers):
    for writer in writers:
        writer.write_status(Status(control=read_control(writer.path.parent).time))


def test_it_waits_for_every_rank_of_the_newest_launch(tmp_path):
    start(tmp_path)
    writers = start(tmp_path, ranks=2, shadow_budget=0.5)

    def follow():
        while read_control(tmp_path) is None:
            time.sleep(0.01)
        acknowledge(*writers)

    threading.Thread(target=follow, daemon=True).start()
    code, out, _ = toy("control", tmp_path, "--pause", "--wait", 60)
    assert code == 0
    assert "Now: paused, with a budget of 0.5" in out
    assert "Acknowledged by 2 workers" in out
    assert (tmp_path / CONTROL).stat().st_mode & 0o777 == 0o600
    assert [path.name for path in tmp_path.glob("control*")] == [CONTROL]

    code, out, _ = toy("control", tmp_path, "--resume", *AT_ONCE)
    assert (code, "No worker has acknowledged" in out) == (3, True)
    acknowledge(writers[0])
    assert "have not acknowledged: 1." in toy("control", tmp_path)[1]


def test_changes_add_up_until_a_restart(tmp_path):
    start(tmp_path, shadow_requests=2)
    assert "As started: checking, with a budget of 0.03" in toy("control", tmp_path)[1]
    assert not (tmp_path / CONTROL).exists()
    for flags in (["--budget", "all"], ["--pause"], ["--requests", 0]):
        state = toy_json("control", tmp_path, *flags, *AT_ONCE)[1]
    assert (state["paused"], state["budget"], state["requests"]) == (True, "all", 0)

    (later,) = start(tmp_path, ahead=100)  # As on a node whose clock is ahead.
    assert toy_json("control", tmp_path)[1]["as_started"]
    toy("control", tmp_path, "--requests", 5, *AT_ONCE)
    control = read_control(tmp_path)
    assert (control.paused, control.budget, control.requests) == (False, None, 5)
    acknowledge(later)
    assert "Last set" in toy("control", tmp_path)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["live", "--budget", "3%"], "--budget must be a share"),
        (["live", "--budget", "0"], "--budget must be a share"),
        (["live", "--requests", "-1"], "--requests must be a whole number"),
        (["live", "--pause", "--resume"], "not allowed with"),
        (["live", "--pause", "--wait", "nan"], "--wait must be"),
        (["parity", "--pause"], "is a parity run"),
        (["absent", "--pause"], "does not exist"),
        ([".", "--pause"], "holds no run"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, arguments, words):
    start(tmp_path / "live")
    start(tmp_path / "parity", shadow_parity=True)
    monkeypatch.chdir(tmp_path)
    code, _, err = toy("control", *arguments)
    assert (code, err.count("\n"), words in err) == (2, 1, True)
    assert not list(tmp_path.rglob("control*"))


def test_a_damaged_file_is_replaced_unless_workers_follow_an_earlier_one(tmp_path):
    (writer,) = start(tmp_path)
    (tmp_path / CONTROL).write_text("{")
    assert "cannot read" in toy("control", tmp_path)[2]
    assert toy("control", tmp_path, "--pause", *AT_ONCE)[0] == 3
    acknowledge(writer)
    (tmp_path / CONTROL).write_text("{")
    code, _, err = toy("control", tmp_path, "--resume", *AT_ONCE)
    assert (code, "Delete it" in err) == (2, True)


@pytest.mark.parametrize("is_loading", [False, True])
def test_a_later_start_that_does_not_serve_leaves_the_server_in_control(tmp_path, is_loading):
    (server,) = start(tmp_path)
    server.hold_lock()
    toy("control", tmp_path, "--pause", *AT_ONCE)
    acknowledge(server)
    (later,) = start(tmp_path, ahead=1)
    later.write_manifest(dataclasses.replace(later.manifest, is_starting=True))
    later.hold_lock()
    if not is_loading:
        later.release_lock()
    code, state = toy_json("control", tmp_path)
    assert (code, state["paused"], state["workers"]) == (0, True, [str(server.path)])
    toy("control", tmp_path, "--budget", 0.5, *AT_ONCE)
    assert read_control(tmp_path).paused
    for writer in (server, later):
        writer.release_lock()
