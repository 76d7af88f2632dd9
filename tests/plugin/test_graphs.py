"""Reasons to turn graphs off that neither bed can give."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_toy.integration import graphs


@pytest.mark.parametrize(
    ("device", "is_lazy", "cache", "reason"),
    [
        ("hpu", False, "auto", None),
        ("hpu", True, "auto", "lazy mode"),
        ("hpu", False, "fp8_inc", "fp8_inc"),
        ("xpu", False, "auto", "graphs on xpu"),
    ],
)
def test_graphs_that_cannot_hold_the_taps_are_named(monkeypatch, device, is_lazy, cache, reason):
    habana = SimpleNamespace(is_lazy=lambda: is_lazy)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.utils.internal", habana)
    monkeypatch.setattr(graphs, "current_platform", SimpleNamespace(device_type=device))
    monkeypatch.setattr(graphs, "_bytes_per_token", lambda config: 1)
    config = mock.Mock(**{"model_config.use_mla": False, "cache_config.cache_dtype": cache})
    found = graphs.why_not_in_graphs(config, keeps_all=False)
    assert found is None if reason is None else reason in found
