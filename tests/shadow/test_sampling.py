"""The budget, the planner and the queue, on simulated time."""

import functools
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shadows import shadow_context
from vllm_toy import load_trace
from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow import checker
from vllm_toy.shadow.budget import _SHARES, TimeBudget
from vllm_toy.shadow.decoder import planner
from vllm_toy.shadow.encoder import EncoderJob
from vllm_toy.shadow.model.sender import Sender
from vllm_toy.trace.parts import RowSkip
from vllm_toy.trace.schema import Layer

LAYER = Layer("layer", "vision", 0, 1)


class Tap:
    """What the planner needs of a layer with 32 heads."""

    module, group, bytes_per_kv_head = SimpleNamespace(num_kv_heads=8, head_size=128), 4, 512

    def __init__(self):
        self.turns, self.tasks = Counter(), {}

    def can_join(self, segment):
        return True


def simulate(share, check_seconds, steps, prompt=2000):
    """Serve four requests at a time in 20 ms steps, and return what was checked."""
    taps, budget, checked = [Tap() for _ in range(12)], TimeBudget(share), []
    budget.begin_serving()  # Or a slow machine would look idle, and checks would be free.
    plan = planner.Planner(taps, budget, skip=pytest.fail)
    names, running = map(str, itertools.count()), {}
    for step in range(steps):
        running = {name: Segment(s.request, s.end, 1) for name, s in running.items()}
        ended = set()
        if step % 25 == 0:
            ended = {name := next(names), *list(running)[:-3]}
            running = {n: s for n, s in running.items() if n not in ended} | {
                name: Segment(RequestState(name, prompt, [], []), 0, prompt)
            }
        plan.plan(SimpleNamespace(segments=running, checkable=running, ended=ended))
        assert len(plan) <= 8
        for index, tap in enumerate(taps):
            for task in tap.tasks.values():
                is_own = task.history.length == task.segment.start
                task.history.length = task.segment.end
                if task.rows is not None:
                    phase = task.segment.phase
                    budget.settle(phase, budget.reserve(phase), check_seconds)
                    checked.append((index, phase, range(8)[task.kv_heads], is_own))
        budget.earn(0.02)
    return checked


@given(st.sampled_from([0.01, 0.03, 0.2]), st.sampled_from([0.001, 0.02, 0.1]))
def test_checks_stay_within_the_share_whatever_they_cost(share, check_seconds):
    steps, up_front = 3000, 13 * check_seconds + 10 * share
    assert (
        len(simulate(share, check_seconds, steps)) * check_seconds
        <= share * steps * 0.02 + up_front
    )


def test_four_minutes_cover_every_layer_head_and_phase_mostly_from_our_own_history():
    checked = simulate(0.03, 0.005, steps=12000)
    covered = {(layer, phase, head) for layer, phase, heads, _ in checked for head in heads}
    assert covered == set(itertools.product(range(12), ("prefill", "decode"), range(8)))
    assert sum(is_own for *_, is_own in checked) > 0.8 * len(checked)


def spent_in_a_long_run(budget, overhead):
    """Each account's share of the serving time, if every one spends all that it can."""
    for _ in range(20_000):
        budget.spend("overhead", overhead * 0.1)
        for account in _SHARES:
            if budget.allows(account):
                budget.spend(account, 0.005)
        budget.earn(0.1)
    return {account: seconds / 2000 for account, seconds in budget.spent.items()}


@pytest.mark.parametrize(("overhead", "for_checks"), [(0.004, 0.006), (0.05, 0.005)])
def test_the_overhead_is_paid_first_but_leaves_half_of_the_budget(overhead, for_checks):
    spent = spent_in_a_long_run(TimeBudget(0.01), overhead)
    assert sum(spent.values()) - spent["overhead"] == pytest.approx(for_checks, rel=0.03)


def test_a_thread_beside_a_model_that_has_every_core_costs_more():
    free, crowded = TimeBudget(0.03), TimeBudget(0.03, has_every_core=True)
    for budget in (free, crowded):
        budget.begin_serving()
        budget.charge("decode", in_thread=1.0)
        budget.charge("model", in_thread=0.0, in_process=1.0)
    assert free.spent == {"decode": 1.0, "model": 1.0}
    assert crowded.spent == {"decode": 2.5, "model": 1.0}


def job():
    x = torch.randn(1, 1, 8)
    tensors = dict.fromkeys(("query", "key", "value", "output"), x)
    return EncoderJob(
        layer=LAYER,
        phase="vision",
        numbering=Numbering(),
        tensors=tensors,
        spec=AttentionSpec(layout="NHD"),
        crops=[],
        max_rows=None,
        seed=0,
    )


@pytest.mark.parametrize(("share", "recorded"), [(0.03, 3), ("all", 10)])
def test_a_full_queue_drops_and_counts_unless_every_call_is_to_be_checked(
    tmp_path, monkeypatch, share, recorded
):
    monkeypatch.setattr(checker, "QUEUE_BYTES", 3 * job().nbytes)
    copied = threading.Event()
    if share != "all":
        monkeypatch.setattr(checker, "fence", lambda device: copied.wait)
    running = shadow_context(tmp_path, [LAYER], share).checker
    taken = [running.submit(job()) for _ in range(10)]
    copied.set()
    running.flush(60)
    trace = load_trace(tmp_path)
    assert (sum(taken), len(trace.findings), trace.runs[0].status.dropped) == (
        recorded,
        recorded,
        10 - recorded,
    )


def test_a_shutdown_with_a_backlog_accounts_for_each_check_once(tmp_path, monkeypatch):
    copied = threading.Event()
    monkeypatch.setattr(checker, "fence", lambda device: copied.wait)
    monkeypatch.setattr(checker, "_LAST_JOB_SECONDS", 0)
    running = shadow_context(tmp_path, [LAYER], 0.03).checker
    for _ in range(5):
        running.submit(job())
    running.flush(0)  # As the worker shuts down,
    running.flush(0)  # and again as Python exits.
    copied.set()
    running.flush(60)
    trace = load_trace(tmp_path)
    status = trace.runs[0].status
    assert (len(trace.findings), status.verdicts, status.dropped) == (1, {"rounding": 1}, 4)


def test_the_checker_takes_one_thread_and_leaves_other_threads_their_count(
    tmp_path, monkeypatch, request
):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    counts = []

    def count():
        counts.append(torch.get_num_threads())

    monkeypatch.setattr(checker, "fence", lambda device: count)
    running = shadow_context(tmp_path, [LAYER], 0.03).checker
    running.submit(job())
    running.flush(60)
    count()
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(count)
    assert counts == [1, 3, 3]


def test_the_sender_takes_one_thread_too(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    counts = []
    child = Mock(ask=lambda setup, tensors: counts.append(torch.get_num_threads()))
    context = shadow_context(tmp_path, [LAYER], 0.03)
    sender = Sender(child, Mock(), Mock(), context, None, lambda: False, lambda: None)
    assert sender.wait_until_ready(60)
    sender.end(RowSkip.SHUTDOWN)
    assert (counts, torch.get_num_threads()) == ([1], 3)
