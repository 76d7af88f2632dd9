"""Temporary folders for recordings and cases, which reveal prompts and must not outlive a run.

A folder is locked while its process lives. So a later run can tell which ones a killed run left.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "vllm-toy-scratch-"
_LOCK = "lock"
_DOOMED = "-removed"
_own: set[Path] = set()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a private folder, which goes at the block's end and on SIGTERM."""
    clear_abandoned()
    with _cleared_on_sigterm():
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        _own.add(folder)
        try:
            with (folder / "new").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / _LOCK)  # No other run ever sees it unlocked.
                yield folder
        finally:
            _remove(folder)
            _own.discard(folder)


def is_scratch(folder: Path) -> bool:
    """Whether this lies in a scratch folder, of any process."""
    return any(name.startswith(_PREFIX) for name in folder.parts)


def _clear_own() -> None:
    for folder in list(_own):
        _remove(folder)


def clear_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # Any error means that it is in use, or someone else's.
        with contextlib.suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            if folder.name.endswith(_DOOMED):  # Its removal was cut short, perhaps after its lock.
                shutil.rmtree(folder)
                continue
            with (folder / _LOCK).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)


def _remove(folder: Path) -> None:
    """Remove a folder. It is renamed first, so that a worker which still records adds no file."""
    with contextlib.suppress(OSError):
        folder = folder.rename(f"{folder}{_DOOMED}")
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _cleared_on_sigterm() -> Iterator[None]:
    """Remove our folders on SIGTERM, unless the program handles that signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(number: int, frame: object) -> None:
        _clear_own()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
