"""An error in shadow mode is counted, and never reaches the server."""

from types import SimpleNamespace
from unittest import mock

from tests.support.shadows import shadow_context
from vllm_toy.integration.rotary import Rotary
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.settings import Settings
from vllm_toy.shadow import session
from vllm_toy.shadow.decoder.rotary import RotaryTap


def test_a_session_that_cannot_start_leaves_the_worker_serving(tmp_path):
    worker = SimpleNamespace(
        vllm_config=None,
        compile_or_warm_up_model=lambda: "warm",
        get_model=mock.Mock(side_effect=MemoryError("planted")),
    )
    session.attach(worker, Settings(shadow=str(tmp_path)))
    assert worker.compile_or_warm_up_model() == "warm"
    worker.vllm_toy_flush()
    assert worker.vllm_toy_status()["errors"] == 1


def test_an_error_while_the_rotary_tap_moves_on_is_counted(tmp_path):
    layer = mock.Mock(tasks={"request": SimpleNamespace(rows=range(1))})
    module = mock.Mock(register_forward_pre_hook=mock.Mock(side_effect=MemoryError("planted")))
    context = shadow_context(tmp_path, [])
    RotaryTap([layer], {layer: Rotary(module, RopeSpec())}).install(context)
    layer.on_call(layer)
    assert context.checker.status.errors == 1
