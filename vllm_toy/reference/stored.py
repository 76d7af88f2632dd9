"""The tensors in a checkpoint's files, as they are stored."""

import pickle
import zipfile
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.reference.repository import Repository, read_json
from vllm_toy.reference.source import first_line

_INDEX = ".index.json"


def with_indexes(*names: str) -> list[str]:
    return [name + ending for name in names for ending in ("", _INDEX)]


def paths_behind(found: Path, repository: Repository) -> list[Path]:
    """The file itself, or the shards that it lists."""
    if not found.name.endswith(_INDEX):
        return [found]
    homes = read_json(found).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(x, str) for x in homes.values()):
        raise InputError(f"cannot read {found}: it has no weight_map of file names")
    paths = []
    for shard in sorted(set(homes.values())):
        path = repository.find(shard)
        if path is None:
            raise InputError(f"{shard} is missing from {repository.name}, whose index lists it")
        paths.append(path)
    return paths


class StoredTensors:
    def __init__(self, paths: list[Path]) -> None:
        self._unpickled: dict[Path, dict[str, Tensor]] = {}  # Only the file that was read last.
        self._homes = {name: path for path in paths for name in self._names_in(path)}

    @property
    def names(self) -> list[str]:
        return list(self._homes)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def read(self, name: str) -> Tensor:
        """It maps the file, which costs no memory of our own."""
        path = self._homes[name]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[name]
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self._unpickled:
            can_map = zipfile.is_zipfile(path)  # Not what torch wrote before 1.6.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
            self._unpickled = {path: tensors}
        return self._unpickled[path]

    def _names_in(self, path: Path) -> list[str]:
        try:
            if path.suffix != ".safetensors":
                return list(self._unpickle(path))
            with safetensors.safe_open(path, "pt") as file:
                return file.keys()
        except pickle.UnpicklingError:  # torch's own message advises to run it as code.
            why = "it is damaged, or holds more than tensors"
        except (OSError, EOFError, RuntimeError, safetensors.SafetensorError) as error:
            why = first_line(error)
        raise InputError(f"cannot read the weights in {path}: {why}")
