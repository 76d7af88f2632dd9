"""Puts our settings into vLLM's configuration, which reaches every worker under any executor."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from vllm_toy.compat.pixtral import is_pixtral
from vllm_toy.compat.version import warn_if_untested
from vllm_toy.errors import InputError, ToyError
from vllm_toy.log import logger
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


def _before(engine_args: Any, settings: Settings) -> None:
    from vllm.platforms import current_platform

    if settings.shadow is None:
        return
    prepare_directory(settings.shadow)
    if current_platform.device_type == "hpu" and not engine_args.enforce_eager:
        engine_args.enforce_eager = True
        logger.warning(
            "Shadow mode turns on --enforce-eager: HPU graphs and compiled blocks would skip its "
            "taps. The shadow budget does not include this slowdown."
        )
    if settings.shadow_parity:
        engine_args.async_scheduling = False  # Rows are keyed by tokens, which must be known.
    if settings.shadow_parity and hasattr(engine_args, "mm_device_do_normalize"):
        # Images are recognised by their normalised pixels, which every version can supply.
        engine_args.mm_device_do_normalize = False


def _after(config: Any, settings: Settings) -> None:
    from vllm.config import CUDAGraphMode

    compilation = config.compilation_config
    if settings.shadow is not None or is_pixtral(config.model_config):
        for name in ("compile_mm_encoder", "cudagraph_mm_encoder"):
            if getattr(compilation, name, False):
                setattr(compilation, name, False)
                why = "shadow mode's taps" if settings.shadow else "the replaced attention"
                logger.warning("vllm_toy turns off %s, which would bypass %s.", name, why)
    if settings.shadow is not None and compilation.cudagraph_mode.has_full_cudagraphs():
        piecewise = compilation.is_attention_compiled_piecewise()
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE if piecewise else CUDAGraphMode.NONE
        logger.warning(
            "Shadow mode sets cudagraph_mode to %s: full CUDA graphs would skip its taps. "
            "The shadow budget does not include this slowdown.",
            compilation.cudagraph_mode.name,
        )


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
        _before(engine_args, settings)
        config = original(engine_args, *args, **kwargs)
        _after(config, settings)
        return config
    except ToyError as error:
        if getattr(engine_args, "toy_exits_on_error", False):
            raise exit_with(error) from None
        raise
