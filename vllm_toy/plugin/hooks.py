"""Where the plugin joins vLLM, in every process."""

import functools
from collections.abc import Mapping

from vllm_toy.integration import compile_cache, engine
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import on_worker_start
from vllm_toy.plugin import config, flags, worker
from vllm_toy.settings import PLUGIN_NAME, VARIABLES


def install(enabled: Mapping[str, object]) -> None:
    engine.declare_variables(VARIABLES)
    compile_cache.ignore_path(PLUGIN_NAME, "shadow", "VLLM_TOY_SHADOW")
    engine.on_parser(flags.add_flags)
    engine.on_parsed(flags.read_flags)
    engine.around_configuration(functools.partial(config.create, enabled))
    on_worker_start(_prepare)


def _prepare(started: Worker) -> None:
    if config.overrides(started.vllm_config).get("shadow") is not None:
        from vllm_toy.integration.gaudi_regions import leave_towers_uncompiled

        leave_towers_uncompiled(started)
    worker.prepare(started)
