"""Which request's tokens stand where in a model runner's calls."""

from vllm_toy.integration.requests import Requests
from vllm_toy.integration.runners.base import Runner
from vllm_toy.integration.runners.gaudi import GaudiRunner
from vllm_toy.integration.runners.packed import PackedRunner

__all__ = ["RUNNERS", "Runner", "runner_for"]

# The first that fits is used.
RUNNERS: list[type[Runner]] = [GaudiRunner, PackedRunner]


def runner_for(model_runner: object, requests: Requests) -> Runner | None:
    if not hasattr(model_runner, "kv_cache_config"):
        return None
    for kind in RUNNERS:
        if kind.fits(model_runner):
            return kind(model_runner, requests)
    return None
