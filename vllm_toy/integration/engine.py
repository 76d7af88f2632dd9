"""Hooks into how vLLM reads its arguments and builds an engine's configuration."""

import argparse
import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vllm_toy.integration.patching import wrap

# vLLM's `EngineArgs` and `VllmConfig`. Their fields differ between versions.
EngineArgs = Any
VllmConfig = Any
Build = Callable[[EngineArgs], VllmConfig]

_FROM_COMMAND_LINE = "toy_exits_on_error"
_ANY_PATH = "(a path)"


def declare_variables(names: Iterable[str]) -> None:
    """Register our environment variables, since vLLM warns of an unknown `VLLM_` one."""
    from vllm import envs

    for name in names:
        envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))


def on_parser(add_flags: Callable[[argparse.ArgumentParser], None]) -> None:
    """Call `add_flags` for the parser of every command that takes engine arguments."""
    from vllm.engine import arg_utils

    def add_cli_args(original: Callable[..., Any], parser: Any) -> Any:
        parser = original(parser)
        add_flags(parser)
        return parser

    wrap(arg_utils.EngineArgs, "add_cli_args", add_cli_args, "parser")


def on_parsed(read_flags: Callable[[argparse.Namespace, EngineArgs], None]) -> None:
    """Call `read_flags` whenever a command line has been turned into engine arguments."""
    from vllm.engine import arg_utils

    def from_cli_args(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
        engine_args = original(cls, args)
        setattr(engine_args, _FROM_COMMAND_LINE, True)
        read_flags(args, engine_args)
        return engine_args

    wrap(arg_utils.EngineArgs, "from_cli_args", from_cli_args, "cls", "args")


def is_from_command_line(engine_args: EngineArgs) -> bool:
    return getattr(engine_args, _FROM_COMMAND_LINE, False)


def around_configuration(create: Callable[[Build, EngineArgs], VllmConfig]) -> None:
    """Let `create` make each engine's configuration, given vLLM's own way to build one."""
    from vllm.engine import arg_utils

    def create_engine_config(
        original: Callable[..., Any], engine_args: EngineArgs, *args: Any, **kwargs: Any
    ) -> VllmConfig:
        return create(lambda given: original(given, *args, **kwargs), engine_args)

    wrap(arg_utils.EngineArgs, "create_engine_config", create_engine_config, "self")


def change_arguments(engine_args: EngineArgs, **changes: object) -> None:
    for name, value in changes.items():
        setattr(engine_args, name, value)


def changed_compilation(engine_args: EngineArgs, changes: Mapping[str, object]) -> object:
    """A changed copy of the arguments' `compilation_config`. The caller's stays as it is."""
    compilation = copy.deepcopy(engine_args.compilation_config)
    vars(compilation).update(changes)
    return compilation


def ignore_path_in_compile_cache(entry: str, setting: str, variable: str) -> None:
    """Keep a path out of the compile cache's key, or each new path would compile again.

    The path may be in `additional_config[entry][setting]` and in the environment's `variable`.
    Whether there is a path stays in the key.
    """
    from vllm import envs
    from vllm.config import VllmConfig

    def of_config(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        extra = config.additional_config
        ours = extra.get(entry) if isinstance(extra, dict) else None
        if isinstance(ours, dict) and ours.get(setting):
            config = copy.copy(config)
            config.additional_config = {**extra, entry: {**ours, setting: _ANY_PATH}}
        return original(config, *args, **kwargs)

    def of_environment(original: Callable[[], dict[str, object]]) -> dict[str, object]:
        factors = original()
        if factors.get(variable):
            factors[variable] = _ANY_PATH
        return factors

    # vLLM 0.26 has the second name. With neither, the only loss is a slower start.
    for name in ("compile_factors", "compute_hash"):
        if hasattr(VllmConfig, name):
            wrap(VllmConfig, name, of_config)
    if hasattr(envs, "compile_factors"):
        wrap(envs, "compile_factors", of_environment)
