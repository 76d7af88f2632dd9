"""What the driver does for replicas, and for workers with their own copy of the checkpoint."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_toy.integration.checkpoint_watch import (
    CHECKPOINT_CHANGE,
    checkpoint_digests,
    watch_checkpoint,
)
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import Source
from vllm_toy.verification.engine_client import EngineClient
from vllm_toy.verification.exchange import Limits, Watchdog
from vllm_toy.verification.workload.builder import WorkloadBuilder
from vllm_toy.verification.workload.plan import build_workload


@pytest.mark.parametrize("num_replicas", [2, 16])
def test_every_replica_gets_a_request_and_each_request_names_its_own(checkpoint, num_replicas):
    model = Checkpoint(Source(str(checkpoint("llama"))))
    limits = Limits(256)
    frontend = mock.MagicMock(num_replicas=num_replicas, **{"config.model_config.max_logprobs": 20})
    frontend.step.side_effect = InterruptedError  # Once a wave has been sent.
    client = EngineClient(frontend)
    workload = client.for_replicas(build_workload(model, limits), WorkloadBuilder(model, limits))
    assert client.idle_replicas == num_replicas
    by_salt = {}
    for wave in workload.waves:
        frontend.add.reset_mock()
        with pytest.raises(InterruptedError):
            list(client.ask(wave, Watchdog()))
        sent = [call.args[2] for call in frontend.add.call_args_list]
        for request, replica in zip([x for x in wave if not x.joins_late], sent, strict=True):
            assert request.name.endswith(f", on data-parallel rank {replica}")
            assert by_salt.setdefault(request.salt, replica) == replica
        assert len(set(sent)) == (num_replicas if wave is workload.waves[0] else 1)
    assert client.idle_replicas == 0


def test_a_worker_says_if_its_copy_of_the_checkpoint_is_not_the_drivers(tmp_path, monkeypatch):
    model = SimpleNamespace(model="model", hf_config_path=None, trust_remote_code=False)
    config = SimpleNamespace(model_config=model)
    (tmp_path / "worker/model").mkdir(parents=True)
    (tmp_path / "worker/model/model.safetensors").write_text("new")
    shutil.copytree(tmp_path / "worker", tmp_path / "driver")
    monkeypatch.chdir(tmp_path / "worker")
    worker = SimpleNamespace(vllm_config=config, load_model=lambda: None)
    watch_checkpoint(worker)
    worker.load_model()
    change = getattr(worker, CHECKPOINT_CHANGE)

    monkeypatch.chdir(tmp_path / "driver")
    assert change(checkpoint_digests(config)) is None
    (tmp_path / "driver/model/model.safetensors").write_text("old")
    assert "another copy of the checkpoint" in change(checkpoint_digests(config))
    assert change() is None
