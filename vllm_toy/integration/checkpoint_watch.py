"""Notices that a checkpoint's files are no longer the ones that a worker loaded.

A reference reads those files later than the engine did, and perhaps on another machine, so a
difference would look like a bug. Every worker imports this module, so it must not import the
reference, as `checkpoint.py` does.
"""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import after_loading, expose

# The worker method that answers as `checkpoint_change` does.
CHECKPOINT_CHANGE = "vllm_toy_checkpoint_change"
_CONFIGS = ("config.json", "params.json")
_READ_BY_A_REFERENCE = (
    *_CONFIGS,
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "*processor_config.json"),
)
_SAMPLED_BLOCKS = 64
_BLOCK_BYTES = 2**14


def watch_checkpoint(worker: Worker) -> None:
    """Begin to watch the files. Call before the model loads, so that a change meanwhile counts."""
    config = worker.vllm_config
    places = _places(config, on_the_hub=False)

    def add_downloads() -> None:
        places.update(_places(config, on_the_hub=True) | places)

    def change(of_driver: Mapping[str, str] | None = None) -> str | None:
        if changed := [path.name for place in places.values() for path in place.changed()]:
            return f"the checkpoint changed on disk after the engine loaded it ({min(changed)})"
        theirs = of_driver or {}
        if unlike := [x for x, ours in _digests(places).items() if theirs.get(x, ours) != ours]:
            file = Path(min(unlike)).name
            return f"a worker loaded another copy of the checkpoint than this machine has ({file})"
        return None

    after_loading(worker, add_downloads)
    expose(worker, CHECKPOINT_CHANGE, change)


def checkpoint_digests(config: Any) -> dict[str, str]:
    """Hash this machine's files. Given the result, a worker also says if it loaded others."""
    return _digests(_places(config, on_the_hub=False) | _places(config, on_the_hub=True))


def _places(config: Any, on_the_hub: bool) -> "dict[str, _Folder | _HubSnapshot]":
    model = config.model_config
    patterns = _READ_BY_A_REFERENCE + (("*.py",) if model.trust_remote_code else ())
    return {
        name: _HubSnapshot(name, config, patterns) if on_the_hub else _Folder(name, patterns)
        for name in {model.model, model.hf_config_path or model.model}
        if os.path.isdir(name) != on_the_hub
    }


def _digests(places: "Mapping[str, _Folder | _HubSnapshot]") -> dict[str, str]:
    return {
        f"{name}/{path.name}": digest.hex()
        for name, place in places.items()
        for path, digest in place.loaded.digests.items()
        if digest is not None
    }


def checkpoint_change(worker: Worker) -> str | None:
    """What changed on disk, as words that follow "because". None if nothing did."""
    return getattr(worker, CHECKPOINT_CHANGE)()


class _Stamp(NamedTuple):
    written: tuple[int, int, int]  # The inode, the size, and the time of the last write.
    # A copy can restore the time of a write, but not this one. chmod and a new link move it too.
    changed_at: int


Stamps = dict[Path, _Stamp]


def _stamps(folder: Path, patterns: tuple[str, ...]) -> Stamps:
    stamps: Stamps = {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                with contextlib.suppress(OSError):
                    stat = path.stat()
                    written = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
                    stamps[path] = _Stamp(written, stat.st_ctime_ns)
    return stamps


def _digest(path: Path, size: int) -> bytes | None:
    """Hash evenly spread blocks of a file, and so all of a small one. None if it is unreadable."""
    digest = hashlib.sha256()
    stride = max(_BLOCK_BYTES, -(-size // _SAMPLED_BLOCKS))
    try:
        with path.open("rb", buffering=0) as file:
            for offset in (*range(0, size, stride), max(0, size - _BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    except OSError:
        return None
    return digest.digest()


class _Loaded:
    """The files as the engine found them."""

    def __init__(self, stamps: Stamps) -> None:
        self.stamps = stamps
        self.digests = {path: _digest(path, x.written[1]) for path, x in stamps.items()}

    def differs(self, path: Path, now: _Stamp | None) -> bool:
        before = self.stamps.get(path)
        if now is None or before is None or now.written != before.written:
            return True
        if now != before:
            digest = _digest(path, now.written[1])
            if digest is None or digest != self.digests[path]:
                return True
            self.stamps[path] = now  # So that it is not read again.
        return False


class _Folder:
    """A local checkpoint. Any file that comes, goes or changes counts."""

    def __init__(self, name: str, patterns: tuple[str, ...]) -> None:
        self._path = Path(name).absolute()
        self._patterns = patterns
        self.loaded = _Loaded(_stamps(self._path, patterns))

    def changed(self) -> list[Path]:
        now = _stamps(self._path, self._patterns)
        return [x for x in self.loaded.stamps | now if self.loaded.differs(x, now.get(x))]


class _HubSnapshot:
    """A checkpoint in the Hub's cache. A branch can move, and later downloads only add files."""

    def __init__(self, name: str, config: Any, patterns: tuple[str, ...]) -> None:
        revision = config.model_config.revision
        self._name = name
        self._revision = getattr(revision, "resolved", revision)
        self._cache = config.load_config.download_dir
        self._patterns = patterns
        self.loaded = _Loaded(self._now())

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
        return [x for x in self.loaded.stamps if self.loaded.differs(x, now.get(x))]
