"""Which vLLM is installed, and which releases have been tested."""

import functools
import re
from importlib.metadata import PackageNotFoundError, version

from vllm_toy.log import logger

TESTED = ((0, 26), (0, 35), (0, 36))
HOST_PLATFORM_NEEDS = (0, 35)


def vllm_version() -> str:
    try:
        return version("vllm")
    except PackageNotFoundError:  # A vendor's build may be distributed under another name.
        import vllm

        return vllm.__version__


def vllm_release() -> tuple[int, int]:
    """The major and minor version, or `(0, 0)` for a build that states none."""
    match = re.match(r"(\d+)\.(\d+)", vllm_version())
    return (int(match[1]), int(match[2])) if match else (0, 0)


@functools.cache
def warn_if_untested() -> None:
    """Log a warning for a release that is not in `TESTED`, once in a process."""
    if vllm_release() not in TESTED:
        tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED)
        logger.warning("vllm_toy is tested with vLLM %s, not with %s.", tested, vllm_version())
