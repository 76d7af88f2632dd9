"""Carries our settings from flags, variables and `enable` into vLLM's configuration.

That configuration reaches every worker under any executor. Those of vLLM's own settings that would
bypass the plugin are changed on the way, and no others.
"""

import argparse
import copy
import difflib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from vllm_toy.errors import InputError, ToyError
from vllm_toy.integration import coverage, graphs
from vllm_toy.integration.engine import (
    Build,
    EngineArgs,
    VllmConfig,
    change_arguments,
    changed_compilation,
    is_from_command_line,
)
from vllm_toy.integration.towers import has_known_tower
from vllm_toy.integration.version import warn_if_untested
from vllm_toy.log import logger
from vllm_toy.settings import OPTIONS, PLUGIN_NAME, Option, Settings
from vllm_toy.trace.writer import prepare_directory

_METRICS = "vllm_toy.plugin.metrics.MetricsMiddleware"
_UNBUDGETED = "The shadow budget does not include this slowdown."


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add our flags to `vllm serve`, or to any other command that takes engine arguments."""
    # vLLM reads --help=vllm_toy as a search for a title with a hyphen.
    group = parser.add_argument_group("vllm-toy", "Settings of the vllm_toy plugin.")
    for option in OPTIONS:
        _add_flag(group.add_argument, option)


def _add_flag(add_argument: Callable[..., object], option: Option) -> None:
    text = f"{option.help}%(default).0s"  # Or argparse would add "(default: None)".
    add = functools.partial(add_argument, option.flag, dest=f"toy_{option.name}", help=text)
    if option.metavar is None:
        add(action=argparse.BooleanOptionalAction)
    elif option.name == "replace":
        add(type=_plugin_name, metavar=option.metavar)
    else:
        add(type=functools.partial(_value, option), metavar=option.metavar)


def _plugin_name(name: str) -> bool:
    if name != PLUGIN_NAME:
        close = difflib.get_close_matches(name.lower(), [PLUGIN_NAME])
        hint = f"did you mean {PLUGIN_NAME}?" if close else f"this flag knows only {PLUGIN_NAME}"
        raise argparse.ArgumentTypeError(f"unknown plugin {name!r}; {hint}")
    return True


def _value(option: Option, text: str) -> object:
    try:
        return option.parse(text, "the value")
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def read_flags(args: argparse.Namespace, engine_args: EngineArgs) -> None:
    """Put the parsed flags into the engine's arguments, and add our metrics to a server."""
    given = {option.name: getattr(args, f"toy_{option.name}", None) for option in OPTIONS}
    _override(engine_args, {name: x for name, x in given.items() if x is not None})
    try:
        settings = Settings.resolve(overrides(engine_args))
    except ToyError as error:
        raise _exit_with(error) from None
    # The API server reads its --middleware list from these arguments later.
    if settings.shadow and hasattr(args, "middleware") and _METRICS not in args.middleware:
        args.middleware = [*args.middleware, _METRICS]


def overrides(holder: EngineArgs | VllmConfig) -> dict[str, Any]:
    """The settings in our entry of `additional_config`."""
    extra = holder.additional_config
    entry = extra.get(PLUGIN_NAME, {}) if isinstance(extra, dict) else {}
    if not isinstance(entry, dict):
        raise InputError(f"additional_config[{PLUGIN_NAME!r}] must map settings to values")
    return entry


def _override(engine_args: EngineArgs, values: Mapping[str, object]) -> None:
    if values:
        entry = {**overrides(engine_args), **values}
        extra = engine_args.additional_config or {}
        change_arguments(engine_args, additional_config={**extra, PLUGIN_NAME: entry})


def _exit_with(error: ToyError) -> SystemExit:
    print(f"{PLUGIN_NAME}: error: {error}", file=sys.stderr)
    return SystemExit(2)


def create(enabled: Mapping[str, object], build: Build, engine_args: EngineArgs) -> VllmConfig:
    """Build an engine's configuration, with our settings in it if any is on."""
    warn_if_untested()  # Also for `verify` and the host platform, which need no setting.
    try:
        settings = Settings.resolve({**enabled, **overrides(engine_args)})
        if settings.shadow is None and settings != Settings(settings.replace, settings.capture):
            logger.warning("Shadow settings have no effect without a directory (--toy-shadow DIR).")
        if not settings.active:
            return build(engine_args)
        _override(engine_args, settings.to_dict())
        if settings.shadow is not None:
            prepare_directory(settings.shadow)
        return build_config(build, engine_args, settings)
    except ToyError as error:
        # On a command line, a refusal is one line and not a traceback.
        if is_from_command_line(engine_args):
            raise _exit_with(error) from None
        raise


def build_config(build: Build, engine_args: EngineArgs, settings: Settings) -> VllmConfig:
    """Build the configuration, without the settings of vLLM that would bypass the plugin.

    What must change depends on the model and on vLLM's defaults, so the configuration is first
    built as the user asked. The changes go into the arguments, and vLLM builds and validates it
    again.
    """
    if settings.shadow is not None and settings.shadow_parity:
        _for_parity(engine_args)
    untouched = copy.copy(engine_args)  # Building fills in defaults.
    config = build(engine_args)
    changes = _for_hpu(config, settings) if current_platform.device_type == "hpu" else {}
    in_compilation = _for_encoder(config, settings) | _for_graphs(config, settings)
    if in_compilation:
        changes["compilation_config"] = changed_compilation(engine_args, in_compilation)
    if not changes:
        return config
    change_arguments(untouched, **changes)
    return build(untouched)


def _for_parity(engine_args: EngineArgs) -> None:
    reasons = {
        "async_scheduling": "rows are filed under their tokens, which must be known",
        "mm_device_do_normalize": "images are recognised by their normalised pixels",
    }
    for name, reason in reasons.items():
        if hasattr(engine_args, name):
            if getattr(engine_args, name):
                logger.warning("Parity mode turns off %s: %s.", name, reason)
            change_arguments(engine_args, **{name: False})


def _why_graphs_must_go(config: VllmConfig, settings: Settings) -> str | None:
    if not settings.shadow_graphs:
        return "--no-toy-shadow-graphs keeps its taps out of graphs"
    return graphs.why_not_in_graphs(config, keeps_all=settings.shadow_budget == "all")


def _for_hpu(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if settings.shadow is None or config.model_config.enforce_eager:
        return {}
    if coverage.why_decoder_unchecked(config) and not coverage.may_have_tower(config):
        return {}
    reason = _why_graphs_must_go(config, settings)
    if reason is None:
        return {}
    logger.warning("Shadow mode turns on --enforce-eager: %s. %s", reason, _UNBUDGETED)
    return {"enforce_eager": True}


def _for_encoder(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if not coverage.may_have_tower(config):
        return {}
    if settings.shadow is None and not (settings.replace and has_known_tower(config.model_config)):
        return {}
    bypassed = "shadow mode's taps" if settings.shadow else "the replaced attention"
    changes: dict[str, object] = {}
    for name in ("compile_mm_encoder", "cudagraph_mm_encoder"):
        if getattr(config.compilation_config, name, False):
            logger.warning("vllm_toy turns off %s, which would bypass %s.", name, bypassed)
            changes[name] = False
    return changes


def _for_graphs(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if settings.shadow is None or coverage.why_decoder_unchecked(config):
        return {}
    compilation = config.compilation_config
    if not graphs.graphs_hold_attention(compilation):
        return {}
    reason = _why_graphs_must_go(config, settings)
    if reason is None:
        return {}
    # For an encoder-decoder model, vLLM would turn piecewise graphs back into full ones.
    can_break = graphs.breaks_at_attention(compilation)
    can_break = can_break and not config.model_config.is_encoder_decoder
    mode = CUDAGraphMode.PIECEWISE if can_break else CUDAGraphMode.NONE
    logger.warning(
        "Shadow mode sets cudagraph_mode to %s instead of %s: %s. %s",
        mode.name,
        compilation.cudagraph_mode.name,
        reason,
        _UNBUDGETED,
    )
    return {"cudagraph_mode": mode}
