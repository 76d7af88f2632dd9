"""Which vLLM is installed, and which have been tested."""

from importlib.metadata import version

from packaging.version import Version

TESTED = ((0, 26), (0, 35))
HOST_PLATFORM_NEEDS = (0, 35)


def vllm_release() -> tuple[int, int]:
    installed = Version(version("vllm"))
    return installed.major, installed.minor
