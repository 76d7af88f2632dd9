"""A request whose plan finds no room in the trace does not pass."""

import pytest

from tests.support.shadows import shadow_context
from tests.support.traces import toy_json
from tests.trace import samples
from vllm_toy.shadow import checker as checking
from vllm_toy.trace.schema import Plan
from vllm_toy.trace.writer import Priority, TraceWriter

REQUEST = "7-0123abcd"


@pytest.fixture
def checker(tmp_path):
    """It has a passing record of the request in every layer."""
    checker = shadow_context(tmp_path, samples.LAYERS).checker
    for layer in range(len(samples.LAYERS)):
        case = samples.case()
        checker._recorder.add(samples.record(case, layer, request=REQUEST), case)
    yield checker
    checker.close()


def outcome(checker, trace):
    checker.write_status()
    code, report = toy_json("report", trace, "--request", 7)
    return code, report["summary"]


def fill(monkeypatch, share):
    monkeypatch.setattr(TraceWriter, "has_room", lambda self, size, priority: priority > share)


def test_a_plan_is_written_for_as_long_as_passing_records_are(checker, tmp_path, monkeypatch):
    fill(monkeypatch, Priority.ROUTINE - 0.01)
    checker.plan(Plan(REQUEST, 40, first_position=32, steps=1), is_asked=False)
    code, summary = outcome(checker, tmp_path)
    assert (code, "came from a cache" in summary) == (3, True)


@pytest.mark.parametrize(("unwritten", "code"), [(1, 0), (0, 3)])
def test_a_plan_waits_for_room_and_one_that_cannot_wait_is_missed(
    checker, tmp_path, monkeypatch, unwritten, code
):
    with monkeypatch.context() as patch:
        fill(patch, 1)
        patch.setattr(checking, "_MAX_UNWRITTEN_PLANS", unwritten)
        checker.plan(Plan(REQUEST, steps=1), is_asked=False)
        if unwritten:
            assert outcome(checker, tmp_path)[0] == 3
    checker.plan(Plan(REQUEST), is_asked=False)
    assert outcome(checker, tmp_path)[0] == code
