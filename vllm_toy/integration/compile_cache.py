"""Keeps a path out of the key of vLLM's compile cache, or each new one would compile again.

Whether there is a path stays in the key.
"""

import copy
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from vllm_toy.integration.patching import wrap

_ANY_PATH = "(a path)"


def ignore_path(entry: str, setting: str, variable: str) -> None:
    """The path may be in `additional_config[entry][setting]`, and in an environment variable."""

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
