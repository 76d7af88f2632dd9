"""Our flags on `vllm serve` and every other command that takes engine arguments."""

import argparse
import difflib
import functools
from collections.abc import Callable

from vllm_toy.errors import InputError, ToyError
from vllm_toy.integration.engine import EngineArgs
from vllm_toy.plugin import config
from vllm_toy.settings import OPTIONS, PLUGIN_NAME, Option, Settings

_METRICS = "vllm_toy.plugin.metrics.MetricsMiddleware"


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


def _add_flag(add_argument: Callable[..., object], option: Option) -> None:
    text = f"{option.help}%(default).0s"  # Or argparse would add "(default: None)".
    add = functools.partial(add_argument, option.flag, dest=f"toy_{option.name}", help=text)
    if option.metavar is None:
        add(action=argparse.BooleanOptionalAction)
    elif option.name == "replace":
        add(type=_plugin_name, metavar=option.metavar)
    else:
        add(type=functools.partial(_value, option), metavar=option.metavar)


def add_flags(parser: argparse.ArgumentParser) -> None:
    # vLLM reads --help=vllm_toy as a search for a title with a hyphen.
    group = parser.add_argument_group("vllm-toy", "Settings of the vllm_toy plugin.")
    for option in OPTIONS:
        _add_flag(group.add_argument, option)


def read_flags(args: argparse.Namespace, engine_args: EngineArgs) -> None:
    given = {option.name: getattr(args, f"toy_{option.name}", None) for option in OPTIONS}
    config.override(engine_args, {name: x for name, x in given.items() if x is not None})
    try:
        settings = Settings.resolve(config.overrides(engine_args))
    except ToyError as error:
        raise config.exit_with(error) from None
    # The API server reads its --middleware list from these arguments later.
    if settings.shadow and hasattr(args, "middleware") and _METRICS not in args.middleware:
        args.middleware = [*args.middleware, _METRICS]
