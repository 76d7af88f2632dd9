"""Where the plugin joins vLLM, in every process."""

import functools
from collections.abc import Mapping

from vllm_toy.integration import engine
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import on_worker_start
from vllm_toy.plugin import config, worker
from vllm_toy.settings import PLUGIN_NAME, VARIABLES


def install(enabled: Mapping[str, object]) -> None:
    engine.declare_variables(VARIABLES)
    engine.ignore_path_in_compile_cache(PLUGIN_NAME, "shadow", "VLLM_TOY_SHADOW")
    engine.on_parser(config.add_flags)
    engine.on_parsed(config.read_flags)
    engine.around_configuration(functools.partial(config.create, enabled))
    on_worker_start(_prepare)


def _prepare(started: Worker) -> None:
    if config.overrides(started.vllm_config).get("shadow") is not None:
        from vllm_toy.integration.towers.patches import leave_towers_uncompiled

        leave_towers_uncompiled(started)
    worker.prepare(started)
