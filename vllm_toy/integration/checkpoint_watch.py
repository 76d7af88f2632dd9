"""Notices that a checkpoint's files are no longer the ones that a worker loaded.

A reference reads those files later than the engine did, so a change would look like a bug.
"""

import contextlib
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import after_loading, expose

# The worker method that answers as `checkpoint_change` does.
CHECKPOINT_CHANGE = "vllm_toy_checkpoint_change"
_CONFIGS = ("config.json", "params.json")
_READ_BY_A_REFERENCE = (
    *_CONFIGS,
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "*processor_config.json"),
)

# By path: the inode, the size, and the times of the last write and of the last change.
# A copy can restore the first time, but not the second.
Stamps = dict[Path, tuple[int, ...]]


def _stamps(folder: Path, patterns: tuple[str, ...]) -> Stamps:
    stamps: Stamps = {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                with contextlib.suppress(OSError):
                    stat = path.stat()
                    stamps[path] = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return stamps


class _Folder:
    """A local checkpoint. Any file that comes, goes or changes counts."""

    def __init__(self, name: str, patterns: tuple[str, ...]) -> None:
        self._path = Path(name).absolute()
        self._patterns = patterns
        self._loaded = _stamps(self._path, patterns)

    def changed(self) -> list[Path]:
        now = _stamps(self._path, self._patterns)
        return [path for path in self._loaded | now if self._loaded.get(path) != now.get(path)]


class _Snapshot:
    """A checkpoint in the Hub's cache. A branch can move, and later downloads only add files."""

    def __init__(self, name: str, config: Any, patterns: tuple[str, ...]) -> None:
        revision = config.model_config.revision
        self._name = name
        self._revision = getattr(revision, "resolved", revision)
        self._cache = config.load_config.download_dir
        self._patterns = patterns
        self._loaded = self._now()

    def _now(self) -> Stamps:
        from huggingface_hub import try_to_load_from_cache

        for file in _CONFIGS:
            with contextlib.suppress(OSError, ValueError):  # The name may be no repository's.
                found = try_to_load_from_cache(self._name, file, self._cache, self._revision)
                if isinstance(found, str):
                    return _stamps(Path(found).parent, self._patterns)
        return {}

    def changed(self) -> list[Path]:
        now = self._now()
        return [path for path, stamp in self._loaded.items() if now.get(path) != stamp]


def watch_checkpoint(worker: Worker) -> None:
    """Call before the model loads, so that a change during loading counts too."""
    config = worker.vllm_config
    model = config.model_config
    patterns = _READ_BY_A_REFERENCE + (("*.py",) if model.trust_remote_code else ())
    names = {model.model, model.hf_config_path or model.model}
    on_the_hub = {name for name in names if not os.path.isdir(name)}
    places: list[_Folder | _Snapshot] = [_Folder(name, patterns) for name in names - on_the_hub]

    def add_downloads() -> None:
        places.extend(_Snapshot(name, config, patterns) for name in on_the_hub)

    def change() -> str | None:
        changed = [path.name for place in places for path in place.changed()]
        if not changed:
            return None
        return f"the checkpoint changed on disk after the engine loaded it ({min(changed)})"

    after_loading(worker, add_downloads)
    expose(worker, CHECKPOINT_CHANGE, change)


def checkpoint_change(worker: Worker) -> str | None:
    """A reason that completes "because ...", or None if the files are as they were loaded."""
    return getattr(worker, CHECKPOINT_CHANGE)()
