"""Whether the worker of a run is still running, and still able to write.

A worker locks a file for as long as it lives, and touches its status twice a second.
"""

import contextlib
import fcntl
import time
from pathlib import Path

from vllm_toy.trace.schema import LOCK, STATUS, Manifest

_FRESH_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.1
# For a worker on another machine, whose lock may not show here, and whose clock may differ.
_REMOTE_SECONDS = 60.0


def this_machine() -> str:
    """Containers have host names of their own, but share their kernel's locks."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _is_locked(run: Path) -> bool | None:
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _touched_at(run: Path) -> float:
    with contextlib.suppress(OSError):
        return (run / STATUS).stat().st_mtime
    return 0.0


def is_running(run: Path, manifest: Manifest) -> bool | None:
    """None if the run cannot tell, as one of an earlier release."""
    is_locked = _is_locked(run)
    if is_locked is False and manifest.machine not in ("", this_machine()):
        return time.time() - _touched_at(run) < _REMOTE_SECONDS
    return is_locked


def has_fallen_silent(run: Path) -> bool:
    """Whether its worker lives and leaves no sign, as on a disk that has become read-only."""
    before = _touched_at(run)
    if not before or abs(time.time() - before) < _FRESH_SECONDS:
        return False
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_locked(run) and _touched_at(run) == before:
        if time.monotonic() > deadline:
            return True
        time.sleep(_POLL_SECONDS)
    return False
