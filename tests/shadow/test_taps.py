"""The module taps with both of their sinks, on a toy model and without an engine."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.shadows import shadow_context
from vllm_toy.integration import recording, taps
from vllm_toy.integration.requests import RequestState, Segment
from vllm_toy.integration.runners import Placement
from vllm_toy.integration.verify_calls import answer_verify
from vllm_toy.oracle.modules.sample import module_key
from vllm_toy.shadow.model.check import LeaderCheck, PassSize
from vllm_toy.shadow.model.sample import SampleSink, batch_of
from vllm_toy.shadow.model.selection import TokenSelector
from vllm_toy.trace.recording import Kernels, Recording
from vllm_toy.verification.collector import Collector

WIDTH = 8
TOKEN_IDS = torch.arange(5)


class ToyLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.attn(self.norm(x))


class ToyStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([ToyLayer(), ToyLayer()])
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


@pytest.fixture
def worker(monkeypatch):
    model = nn.ModuleDict({"text": ToyStack(), "audio": ToyStack()})
    audio_layer = type("AudioLayer", (ToyLayer,), {})
    for layer in model.audio.layers:
        layer.__class__ = audio_layer
    monkeypatch.setattr(taps, "decoder_layers", lambda config: {"0": model.text.layers[0].attn})
    parallel = mock.Mock(
        world_size=1,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        data_parallel_index=0,
        use_sequence_parallel_moe=False,
    )
    config = mock.Mock(parallel_config=parallel, **{"cache_config.kv_sharing_fast_prefill": False})
    model_runner = SimpleNamespace(execute_model=lambda step: step.run(), sample_tokens=lambda: 0)
    return SimpleNamespace(
        rank=0, vllm_config=config, model_runner=model_runner, get_model=lambda: model
    )


@pytest.fixture
def runner():
    """The request's tokens follow one row of padding."""
    return mock.Mock(
        placement=lambda segment: Placement(0, 1),
        copy_token_ids=lambda run: TOKEN_IDS[run],
    )


@pytest.fixture
def segment():
    return Segment(RequestState("request", 4, [], []), 0, 4)


def live_check(worker, runner, folder):
    context = shadow_context(folder, [])
    context.checker.status.references_wanted = 1
    context.checker.plan = mock.Mock()
    modules = taps.EngineLayout(worker.get_model(), worker.vllm_config).decoder_taps()
    sink = SampleSink(runner, context, [], modules, has_room_for_all=True)
    sender = mock.Mock(has_ended=False, exchange=None)
    selector = TokenSelector(has_mrope=False, max_tokens=16)
    return LeaderCheck(worker, context, sink, selector, sender, PassSize(8, 4)), context.checker


def hooked(model):
    return [x for x in model.modules() if x._forward_pre_hooks or "forward" in vars(x)]


def test_a_recording_and_a_live_sample_hold_the_same_rows(
    worker, runner, segment, tmp_path, monkeypatch
):
    model = worker.get_model()
    x = torch.randn(5, WIDTH)
    monkeypatch.setattr(recording, "runner_for", lambda *_: runner)
    monkeypatch.setattr(recording, "Requests", lambda **_: mock.Mock(segments={"request": segment}))
    monkeypatch.setattr(recording, "find_decoder_layers", lambda *_: [])
    monkeypatch.setattr(recording, "_kernels_of", lambda *_: Kernels())
    monkeypatch.setattr(recording.graphs, "calls_every_module", lambda config: True)
    worker.load_model = lambda: None
    answer_verify(worker)
    collector = Collector(lambda method, *args: [getattr(worker, method)(*args)], tmp_path, 100)
    collector.start()
    step = SimpleNamespace(
        run=lambda: model.text(model.audio(x)), scheduled_encoder_inputs={}, scheduled_new_reqs=[]
    )
    worker.model_runner.execute_model(step)
    collector.stop()
    assert (collector.problem, hooked(model)) == (None, [])
    (recorded,) = Recording.all_in(tmp_path)

    check, checker = live_check(worker, runner, tmp_path / "trace")
    check.begin_step([segment], [segment])
    output = model.text(model.audio(x))
    check.end_step()
    assert (checker.status.errors, hooked(model)) == (0, [])
    (pending,) = check.sender.add.call_args.args
    sample = batch_of([pending]).tensors

    parts = [f"text.layers.{depth}.{name}" for depth in (0, 1) for name in ("norm", "attn")]
    assert pending.called == [*parts, "text.norm"]
    assert torch.equal(sample[module_key("text.norm", "output")], output[1:])
    for path in pending.called:
        for slot in ("input", "output"):
            (stretch,) = recorded.stretches(path, slot, "request")
            assert torch.equal(stretch.rows, sample[module_key(path, slot)])
    (of_encoder,) = recorded.stretches("audio.layers.0", "input", "request")
    assert torch.equal(of_encoder.rows, x)


def test_a_step_without_selections_has_no_hooks(worker, runner, tmp_path):
    check, _ = live_check(worker, runner, tmp_path)
    check.begin_step([], [])
    assert not hooked(worker.get_model())
    check.end_step()
    check.sender.add.assert_not_called()


def test_a_request_is_still_owed_a_token_after_an_error_in_the_selection(
    worker, runner, segment, tmp_path, monkeypatch
):
    monkeypatch.setattr(TokenSelector, "everything", mock.Mock(side_effect=MemoryError("planted")))
    check, checker = live_check(worker, runner, tmp_path)
    check.begin_step([segment], [segment])
    check.end_step()
    plan, _ = checker.plan.call_args.args
    assert (checker.status.errors, plan.request, plan.part_tokens) == (1, "request", 1)
