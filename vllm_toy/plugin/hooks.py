"""The functions of vLLM that the plugin wraps in every process."""

import functools
from collections.abc import Mapping
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_toy.integration.patching import wrap
from vllm_toy.plugin import config, flags, worker


def install(enabled: Mapping[str, Any]) -> None:
    wrap(EngineArgs, "add_cli_args", flags.add_cli_args, "parser")
    wrap(EngineArgs, "from_cli_args", flags.from_cli_args, "cls", "args")
    wrap(EngineArgs, "create_engine_config", functools.partial(config.create, enabled), "self")
    # Plugins load inside `init_worker`, so this is the first call that a worker's plugin sees.
    wrap(WorkerWrapperBase, "init_device", worker.init_device, "self")
