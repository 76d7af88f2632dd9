"""Puts our settings into vLLM's configuration, which reaches every worker under any executor."""

import sys
from collections.abc import Mapping
from typing import Any

from vllm_toy.errors import InputError, ToyError
from vllm_toy.integration.engine import (
    Build,
    EngineArgs,
    VllmConfig,
    change_arguments,
    is_from_command_line,
)
from vllm_toy.integration.version import warn_if_untested
from vllm_toy.log import logger
from vllm_toy.plugin.engine_settings import build_config
from vllm_toy.settings import PLUGIN_NAME, Settings
from vllm_toy.trace.writer import prepare_directory


def overrides(holder: EngineArgs | VllmConfig) -> dict[str, Any]:
    """Our entry in `additional_config`."""
    extra = holder.additional_config
    entry = extra.get(PLUGIN_NAME, {}) if isinstance(extra, dict) else {}
    if not isinstance(entry, dict):
        raise InputError(f"additional_config[{PLUGIN_NAME!r}] must map settings to values")
    return entry


def override(engine_args: EngineArgs, values: Mapping[str, object]) -> None:
    if values:
        entry = {**overrides(engine_args), **values}
        extra = engine_args.additional_config or {}
        change_arguments(engine_args, additional_config={**extra, PLUGIN_NAME: entry})


def exit_with(error: ToyError) -> SystemExit:
    print(f"{PLUGIN_NAME}: error: {error}", file=sys.stderr)
    return SystemExit(2)


def create(enabled: Mapping[str, object], build: Build, engine_args: EngineArgs) -> VllmConfig:
    try:
        settings = Settings.resolve({**enabled, **overrides(engine_args)})
        if settings.shadow is None and settings != Settings(settings.replace):
            logger.warning("Shadow settings have no effect without a directory (--toy-shadow DIR).")
        if not settings.active:
            return build(engine_args)
        warn_if_untested()
        override(engine_args, settings.to_dict())
        if settings.shadow is not None:
            prepare_directory(settings.shadow)
        return build_config(build, engine_args, settings)
    except ToyError as error:
        # On a command line, a refusal is one line and not a traceback.
        if is_from_command_line(engine_args):
            raise exit_with(error) from None
        raise
