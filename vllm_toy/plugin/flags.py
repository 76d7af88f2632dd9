"""Our flags on `vllm serve` and every other command that takes engine arguments."""

import argparse
import difflib
import functools
from collections.abc import Callable
from typing import Any

from vllm_toy.errors import InputError, ToyError
from vllm_toy.plugin import config
from vllm_toy.settings import OPTIONS, PLUGIN_NAME, Option, Settings

_METRICS = "vllm_toy.plugin.metrics.MetricsMiddleware"


def _plugin_name(name: str) -> bool:
    if name != PLUGIN_NAME:
        close = difflib.get_close_matches(name.lower(), [PLUGIN_NAME])
        hint = f"did you mean {PLUGIN_NAME}?" if close else f"this flag knows only {PLUGIN_NAME}"
        raise argparse.ArgumentTypeError(f"unknown plugin {name!r}; {hint}")
    return True


def _value(option: Option, text: str) -> Any:
    try:
        return option.parse(text, "the value")
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_cli_args(original: Callable[..., Any], parser: Any) -> Any:
    parser = original(parser)
    # vLLM reads --help=vllm_toy as a search for a title with a hyphen.
    group = parser.add_argument_group("vllm-toy", "Settings of the vllm_toy plugin.")
    for option in OPTIONS:
        reading: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if option.metavar is not None:
            parse = _plugin_name if option.name == "replace" else functools.partial(_value, option)
            reading = {"type": parse, "metavar": option.metavar}
        text = f"{option.help}%(default).0s"  # Or argparse would add "(default: None)".
        group.add_argument(option.flag, dest=f"toy_{option.name}", help=text, **reading)
    return parser


def from_cli_args(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    engine_args = original(cls, args)
    given = {option.name: getattr(args, f"toy_{option.name}", None) for option in OPTIONS}
    config.override(engine_args, {name: x for name, x in given.items() if x is not None})
    # On a command line, a refusal is one line and not a traceback.
    engine_args.toy_exits_on_error = True
    try:
        settings = Settings.resolve(config.overrides(engine_args))
    except ToyError as error:
        raise config.exit_with(error) from None
    # The API server reads its --middleware list from these arguments later.
    if settings.shadow and _METRICS not in getattr(args, "middleware", [_METRICS]):
        args.middleware = [*args.middleware, _METRICS]
    return engine_args
