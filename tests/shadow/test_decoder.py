"""The decoder's shadow without an engine: vllm-gaudi's layout, and what cannot be checked."""

from types import SimpleNamespace

import pytest
import torch

from tests.shadow.gaudi_runner import BLOCK, Runner, Worker
from tests.support.modules import vllm_context
from tests.support.traces import blamed, toy, toy_json
from vllm_toy import load_trace
from vllm_toy.settings import Settings
from vllm_toy.shadow.session import attach


@pytest.fixture
def loaded(tmp_path):
    with vllm_context() as config:
        worker = Worker(config)
        attach(SimpleNamespace(worker=worker), Settings(shadow=str(tmp_path), shadow_budget="all"))
        worker.load_model()
        yield worker


@pytest.fixture
def worker(loaded):
    """After a whole prefill, the first chunk of another, and one with a cached prefix."""
    loaded.compile_or_warm_up_model()
    loaded.step(new=[("a", [5, 2, 7], 0, 20), ("b", [1, 9], 0, 11)])
    loaded.step(
        new=[("c", [5, 2, 4], 16, 4)], running=[("a", [5, 2, 7], 20, 1), ("b", [1, 9, 3], 11, 9)]
    )
    return loaded


def decode(worker):
    worker.step(running=[("a", [5, 2, 7], 21, 1), ("b", [1, 9, 3], 20, 1), ("c", [5, 2, 4], 20, 1)])


def test_padded_prefills_and_flat_decodes_are_matched_to_their_requests(worker, tmp_path):
    decode(worker)
    records = list(load_trace(tmp_path))
    assert not blamed(records)
    assert sorted((r.request, r.phase, r.history, r.finding.rows // 4) for r in records) == [
        ("a", "decode", "own", 1),
        ("a", "decode", "own", 1),
        ("a", "prefill", "own", 20),
        ("b", "decode", "own", 1),
        ("b", "prefill", "own", 9),
        ("b", "prefill", "own", 11),
        ("c", "decode", "cache", 1),
        ("c", "prefill", "cache", 4),
    ]


def failures(trace):
    return [
        (record.request, record.finding.causes[0]) for record in load_trace(trace) if record.failed
    ]


def test_an_overwritten_block_is_blamed_on_the_request_that_reads_it(worker, tmp_path):
    runner = worker.model_runner
    runner.cache[1][runner._resolve_block(9) * BLOCK :][:BLOCK] += 1
    decode(worker)
    assert failures(tmp_path) == [("b", "kv_history")]


def test_a_wrong_block_list_is_named(worker, tmp_path):
    def spoil(metadata):
        metadata.block_list[metadata.block_list == worker.model_runner._resolve_block(1)] = 0

    worker.model_runner.spoil = spoil
    decode(worker)
    assert failures(tmp_path) == [("b", "kv_history")]
    assert "block_list names other blocks" in toy("report", tmp_path)[1]


def test_an_unknown_runner_is_listed_as_unchecked(loaded, tmp_path, monkeypatch):
    monkeypatch.delattr(Runner, "_resolve_block")
    monkeypatch.setattr(Runner, "_forward", lambda *args, **kwargs: None)
    loaded.compile_or_warm_up_model()
    loaded.step(new=[("a", [5, 2, 7], 0, 20)])
    code, out, _ = toy("report", tmp_path)
    assert code == 3
    assert "metadata layout is unknown" in out


def test_mla_and_state_space_layers_are_listed_with_the_reason(loaded, tmp_path):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    for name, kind in (("mla", MLAAttention), ("mixer", MambaMixer2)):
        torch.nn.Module.__init__(layer := object.__new__(kind))  # Their kernels need a GPU.
        loaded.vllm_config.compilation_config.static_forward_context[name] = layer
    loaded.compile_or_warm_up_model()
    loaded.step(new=[("a", [5, 2, 7], 0, 20)])
    layers = {layer["name"]: layer for layer in toy_json("report", tmp_path)[1]["layers"]}
    assert [layer["verdict"] for layer in layers.values()] == ["rounding", "unchecked", "unchecked"]
    assert "MLA" in layers["mla"]["unchecked"]
    assert "state-space" in layers["mixer"]["unchecked"]
