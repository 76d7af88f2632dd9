"""Puts our settings into vLLM's configuration, which reaches every worker under any executor."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from vllm_toy.errors import InputError, ToyError
from vllm_toy.integration.version import warn_if_untested
from vllm_toy.log import logger
from vllm_toy.plugin.engine_settings import build_config
from vllm_toy.settings import PLUGIN_NAME, Settings
from vllm_toy.trace.writer import prepare_directory


def overrides(holder: Any) -> dict[str, Any]:
    """Our entry in the `additional_config` of engine arguments or of a configuration."""
    extra = holder.additional_config
    entry = extra.get(PLUGIN_NAME, {}) if isinstance(extra, dict) else {}
    if not isinstance(entry, dict):
        raise InputError(f"additional_config[{PLUGIN_NAME!r}] must map settings to values")
    return entry


def override(engine_args: Any, values: Mapping[str, Any]) -> None:
    if values:
        entry = {**overrides(engine_args), **values}
        engine_args.additional_config = {
            **(engine_args.additional_config or {}),
            PLUGIN_NAME: entry,
        }


def exit_with(error: ToyError) -> SystemExit:
    print(f"{PLUGIN_NAME}: error: {error}", file=sys.stderr)
    return SystemExit(2)


def create(
    enabled: Mapping[str, Any],
    original: Callable[..., Any],
    engine_args: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        settings = Settings.resolve({**enabled, **overrides(engine_args)})
        if settings.shadow is None and settings != Settings(settings.replace):
            logger.warning("Shadow settings have no effect without a directory (--toy-shadow DIR).")
        if not settings.active:
            return original(engine_args, *args, **kwargs)
        warn_if_untested()
        override(engine_args, settings.to_dict())
        if settings.shadow is not None:
            prepare_directory(settings.shadow)
        return build_config(lambda given: original(given, *args, **kwargs), engine_args, settings)
    except ToyError as error:
        if getattr(engine_args, "toy_exits_on_error", False):
            raise exit_with(error) from None
        raise
