"""How a sweep is spread over steps, on simulated time."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.shadow.budget import _SHARES, TimeBudget
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder import sweep
from vllm_toy.shadow.decoder.tap import DecoderTap

LAYERS = 30
LAYER_SECONDS = 0.001


def tap():
    layer = DecoderTap.__new__(DecoderTap)
    layer.module = SimpleNamespace(num_kv_heads=2)
    layer.formula = SimpleNamespace(dtype=torch.float32)
    layer.cache = layer.capture = mock.Mock()
    layer.bytes_per_kv_head = 512
    return layer


@pytest.fixture
def swept(monkeypatch):
    """Returns, for each step, the request and the layers that were swept."""

    def serve(step_seconds, steps, length=1, is_busy=False):
        clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
        monkeypatch.setattr(sweep, "time", clock)
        budget = TimeBudget(0.03)
        sweeper = sweep.Sweep([tap() for _ in range(LAYERS)], Context(budget, mock.Mock()))
        segments = [Segment(RequestState(name, 4, [], []), 4, length) for name in "abc"]
        log = []
        for _ in range(steps):
            sweeper.begin_step(segments, is_busy)
            aimed = {n: x.segment.request.id for n, x in enumerate(sweeper._probes) if x.segment}
            log.append(aimed)
            budget.spend("sweep", LAYER_SECONDS * len(aimed))
            clock.now += step_seconds
            sweeper.end_step()
            budget.earn(step_seconds)
        return log

    return serve


@pytest.mark.parametrize("is_busy", [False, True])
def test_short_steps_share_a_sweep_that_stays_with_its_request(swept, is_busy):
    log = swept(0.1, 1000, is_busy=is_busy)
    assert max(map(len, log)) <= 6
    in_order = [place for step in log for place in step.items()]
    share = _SHARES["sweep"] / sum(_SHARES.values())
    assert len(in_order) * LAYER_SECONDS == pytest.approx(0.03 * share * 110, rel=0.05)
    for start in range(0, len(in_order) - LAYERS, LAYERS):
        layers, requests = zip(*in_order[start : start + LAYERS], strict=True)
        assert (layers, len(set(requests))) == (tuple(range(LAYERS)), 1)
    assert {request for _, request in in_order} == set("abc")


def test_a_sweep_rests_in_every_other_busy_step(swept):
    assert [bool(step) for step in swept(0.1, 4, is_busy=True)] == [False, True, False, True]


def test_a_long_step_and_a_prompt_get_a_whole_sweep(swept):
    assert {len(step) for step in swept(1.0, 40)[10:]} == {0, LAYERS}
    assert {len(step) for step in swept(0.1, 100, length=8)} == {0, LAYERS}
