"""vLLM's entry points into the package, and `enable`."""

import functools
import os
import sys

from vllm_toy.errors import UnsupportedError
from vllm_toy.settings import DEFAULT_BUDGET, PLUGIN_NAME, VARIABLES, Budget, parse_values


class _Default(float):
    """Tells the default budget from the same number passed on purpose."""


_DEFAULT_BUDGET = _Default(DEFAULT_BUDGET)
# What `enable` asked for. It applies to every engine that this process creates afterwards.
enabled: dict[str, object] = {}


def enable(
    *,
    replace: bool = True,
    shadow: str | os.PathLike[str] | None = None,
    shadow_budget: Budget = _DEFAULT_BUDGET,
    **more: object,
) -> None:
    """Turn the plugin on for engines created from now on. docs/settings.md lists `more`.

    Arguments override the environment, which still supplies those that are left out.
    """
    if excluded_by_allowlist():
        raise UnsupportedError(
            f"VLLM_PLUGINS={os.environ['VLLM_PLUGINS']!r} keeps vLLM from loading this plugin; "
            f"add {PLUGIN_NAME} to that list, or unset it"
        )
    budget = None if shadow_budget is _DEFAULT_BUDGET else shadow_budget
    values = parse_values({"replace": replace, "shadow": shadow, "shadow_budget": budget, **more})
    enabled.clear()
    enabled.update(values)
    if "vllm.engine.arg_utils" in sys.modules:  # vLLM may have loaded its plugins already.
        register()


def excluded_by_allowlist() -> bool:
    """Whether `VLLM_PLUGINS` keeps vLLM from loading this plugin."""
    return PLUGIN_NAME not in os.environ.get("VLLM_PLUGINS", PLUGIN_NAME).split(",")


def register() -> None:
    """Hook into vLLM, which calls this in every process.

    The hooks change nothing in an engine that has not asked for them. If a function that they wrap
    has changed, this raises `UnsupportedError` with its name.
    """
    from vllm_toy.integration import engine
    from vllm_toy.integration.worker import before_worker_imports, on_worker_start
    from vllm_toy.plugin import config, worker

    engine.declare_variables(VARIABLES)
    engine.ignore_path_in_compile_cache(PLUGIN_NAME, "shadow", "VLLM_TOY_SHADOW")
    engine.on_parser(config.add_flags)
    engine.on_parsed(config.read_flags)
    engine.around_configuration(functools.partial(config.create, enabled))
    before_worker_imports(worker.start_reference)
    on_worker_start(worker.prepare)
