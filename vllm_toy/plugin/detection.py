"""The platform plugin: claims the machine only if nothing else does."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from importlib.metadata import EntryPoint, entry_points

from vllm_toy.integration.version import HOST_PLATFORM_NEEDS, vllm_release
from vllm_toy.log import logger
from vllm_toy.settings import PLUGIN_NAME


def _detect_with(entry: EntryPoint) -> str | None:
    detect = entry.load()
    return detect()


def _other_detectors() -> Iterator[Callable[[], str | None]]:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    yield from builtin_platform_plugins.values()
    allowed = envs.VLLM_PLUGINS
    for entry in entry_points(group="vllm.platform_plugins"):
        if entry.name != PLUGIN_NAME and (allowed is None or entry.name in allowed):
            yield functools.partial(_detect_with, entry)


def _claims(detect: Callable[[], str | None]) -> bool:
    # vLLM runs each detector too, logs its failure and counts it as no claim.
    with contextlib.suppress(Exception):
        return detect() is not None
    return False


@functools.cache
def host_platform() -> str | None:
    """The host platform's class path, or None if another platform claims this machine."""
    if any(_claims(detect) for detect in _other_detectors()):
        return None
    if vllm_release() < HOST_PLATFORM_NEEDS:
        logger.warning(
            "No accelerator was found, and vllm_toy's host platform needs vLLM %d.%d.",
            *HOST_PLATFORM_NEEDS,
        )
        return None
    # vLLM reads an empty list as "GPUs come later" and keeps Triton on. -1 hides them as well.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "vllm_toy.host.platform.HostPlatform"
