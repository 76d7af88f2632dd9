"""Opens a worker's run in the trace before its model loads.

A start that is slow, or fails, then shows as a start without checks, and a report cannot mistake
an older run for the newest.
"""

import dataclasses
import re
import time
from collections.abc import Sequence

from vllm.platforms import current_platform

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.features import Feature, features_on
from vllm_toy.integration.protocols import Worker
from vllm_toy.settings import Settings
from vllm_toy.shadow.steps import paths_on
from vllm_toy.trace.liveness import this_machine
from vllm_toy.trace.schema import Layer, Manifest, Status
from vllm_toy.trace.versions import installed_versions
from vllm_toy.trace.writer import TraceWriter

_LORA = Feature("LoRA adapters", "only attention is checked for the requests that use one")


def open_run(worker: Worker, settings: Settings) -> TraceWriter:
    assert settings.shadow is not None
    writer = TraceWriter(settings.shadow, _manifest(worker, settings), settings.shadow_max_size)
    writer.write_status(Status())
    writer.hold_lock()
    return writer


def list_layers(writer: TraceWriter, layers: Sequence[Layer], device_type: str) -> None:
    """`device_type` is where the weights turned out to be."""
    manifest = dataclasses.replace(
        writer.manifest, layers=tuple(layers), device=_describe(device_type), is_starting=False
    )
    writer.restore()
    writer.write_manifest(manifest)


def _manifest(worker: Worker, settings: Settings) -> Manifest:
    config = worker.vllm_config
    recorded = {name: x for name, x in settings.to_dict().items() if name != "shadow"}
    recorded["tensor_parallel_size"] = config.parallel_config.tensor_parallel_size
    recorded["world_size"] = config.parallel_config.world_size
    features = features_on(config) + ([_LORA] if config.lora_config else [])
    return Manifest(
        model=config.model_config.served_model_name,
        device=_describe(current_platform.device_type),
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        layers=(),
        rank=worker.rank,
        versions=installed_versions(),
        settings=recorded,
        started=time.time(),
        start_id=_start_id(config),
        machine=this_machine(),
        keeps_status=True,
        is_starting=True,
        features=tuple(features),
        paths=paths_on(config),
    )


def _describe(device_type: str) -> str:
    return f"cuda ({current_platform.get_device_name()})" if device_type == "cuda" else device_type


def _start_id(config: VllmConfig) -> str:
    """Empty where the ranks build their own configurations, and so have different ids."""
    parallel = config.parallel_config
    if parallel.nnodes > 1 or parallel.distributed_executor_backend == "external_launcher":
        return ""
    return re.sub(r"_dp\d+\Z", "", config.instance_id)
