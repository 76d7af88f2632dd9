"""The control file, requests that ask to be checked, and idle time."""

from types import SimpleNamespace

import pytest

from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.settings import Settings
from vllm_toy.shadow import budget, control
from vllm_toy.trace.control import CONTROL, Control
from vllm_toy.trace.schema import Status, to_line


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(control, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("text", "parity", "is_obeyed"),
    [
        (to_line(Control(paused=True, budget=0.5, time=11)), False, True),
        (to_line(Control(paused=True, budget=0.5, time=9)), False, False),
        (to_line(Control(paused=True, budget=0.5, time=11)), True, False),
        (to_line(Control(paused=True, budget=7, time=11)), False, False),
        (b'{"paused": tr', False, False),
    ],
)
def test_only_a_sound_file_from_after_the_start_is_obeyed(tmp_path, text, parity, is_obeyed):
    status = Status()
    controls = control.Controls(Settings(shadow=str(tmp_path), shadow_parity=parity), status, 10)
    (tmp_path / CONTROL).write_bytes(text)
    controls.poll()
    expected = (True, 0.5, 11) if is_obeyed else (False, 0.03, 0)
    assert (controls.pauses(), controls.budget, status.control) == expected


def test_requests_are_admitted_up_to_the_rate(tmp_path, clock):
    status = Status()
    settings = Settings(shadow=str(tmp_path), shadow_requests=2)
    asks = control.CheckRequests(control.Controls(settings, status, 0), status)
    admitted = []
    for clock.now in (0, 10, 20, 59, 61, 62, 71):
        request = RequestState("id", 4, [], [], asks_for_check=True)
        asks.admit(SimpleNamespace(ended={"id"}, segments={"id": Segment(request, 0, 4)}))
        admitted.append(request in asks)
    assert admitted == [True, True, False, False, True, False, True]
    assert status.asked == {"accepted": 4, "over_rate": 3}


@pytest.mark.parametrize(("idle", "is_free"), [(0.2, False), (0.8, False), (1.5, True)])
def test_a_check_is_free_if_the_server_was_idle_throughout(clock, idle, is_free):
    time_budget = budget.TimeBudget(0.03)
    time_budget.begin_serving()
    estimate = time_budget.reserve("decode")
    time_budget.end_serving()
    clock.now += idle
    time_budget.settle("decode", estimate, 1.0)
    assert time_budget.allows("decode") == is_free
