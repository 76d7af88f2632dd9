"""Which request's tokens stand where in a model runner's calls."""

from typing import Any

from vllm_toy.integration.requests import Requests
from vllm_toy.integration.runners.base import Runner
from vllm_toy.integration.runners.gaudi import GaudiRunner
from vllm_toy.integration.runners.packed import PackedRunner

__all__ = ["Runner", "runner_for"]


def runner_for(model_runner: Any, requests: Requests) -> Runner | None:
    if not hasattr(model_runner, "kv_cache_config"):
        return None
    if hasattr(model_runner, "_resolve_block"):
        return GaudiRunner(model_runner, requests)
    if type(model_runner).__module__.startswith("vllm.v1.worker."):
        return PackedRunner(model_runner, requests)
    return None
