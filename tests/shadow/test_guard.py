"""An error in shadow mode is counted, and never reaches the server."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.shadows import shadow_context
from vllm_toy.settings import Settings
from vllm_toy.shadow.decoder.tap import RotaryTap
from vllm_toy.shadow.start import attach


@pytest.mark.parametrize(
    "config", [None, mock.Mock(model_config=SimpleNamespace(hf_text_config={}))]
)
def test_a_session_that_cannot_start_leaves_the_worker_serving(config, tmp_path):
    worker = SimpleNamespace(
        vllm_config=config,
        compile_or_warm_up_model=lambda: "warm",
        get_model=mock.Mock(side_effect=MemoryError("planted")),
    )
    attach(worker, Settings(shadow=str(tmp_path)))
    assert worker.compile_or_warm_up_model() == "warm"
    worker.vllm_toy_flush()
    assert worker.vllm_toy_status()["errors"] == 1


def test_an_error_while_watching_a_rotation_is_counted(tmp_path):
    layer = mock.Mock(tasks={"request": SimpleNamespace(rows=range(1))})
    site = mock.Mock(watched=mock.Mock(side_effect=MemoryError("planted")))
    parent = torch.nn.Identity()
    context = shadow_context(tmp_path, [])
    tap = RotaryTap(layer, parent, site, mock.Mock())
    tap.install(context)
    tap.begin_step([])
    assert parent("served") == "served"
    tap.end_step()
    parent("unwatched")
    assert context.checker.status.errors == 1
