"""Which of an engine's graphs skip Python, from its configuration."""

from typing import Any

from vllm.platforms import current_platform

from vllm_toy.integration import coverage


def has_gaudi_graphs(config: Any) -> bool:
    """Compiled regions, or in lazy mode HPU graphs. vLLM's own settings know of neither."""
    return current_platform.device_type == "hpu" and not config.model_config.enforce_eager


def calls_every_module(config: Any) -> bool:
    """Whether Python calls every module of the decoder in every step, so that hooks fire."""
    return coverage.runs_eagerly(config.compilation_config) and not has_gaudi_graphs(config)
