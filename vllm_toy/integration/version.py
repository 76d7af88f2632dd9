"""Which vLLM is installed, and which have been tested."""

from importlib.metadata import version

from packaging.version import Version

from vllm_toy.log import logger

TESTED = ((0, 26), (0, 35), (0, 36))
HOST_PLATFORM_NEEDS = (0, 35)


def vllm_release() -> tuple[int, int]:
    installed = Version(version("vllm"))
    return installed.major, installed.minor


def warn_if_untested() -> None:
    if vllm_release() not in TESTED:
        tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED)
        logger.warning("vllm_toy is tested with vLLM %s, not with %s.", tested, version("vllm"))
