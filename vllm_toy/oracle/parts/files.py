"""The tensors in a checkpoint's files, read one at a time."""

import json
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.utils import cached_file

from vllm_toy.errors import InputError
from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference, first_line

_NAMES = ("model.safetensors", "pytorch_model.bin")


class WeightFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        quantisation = getattr(checkpoint.config, "quantization_config", None)
        if quantisation:
            method = quantisation.get("quant_method")
            raise NoReference(f"its weights are quantised by {method}, which we cannot undo")
        self._checkpoint = checkpoint
        try:
            self._homes = {name: path for path in self._paths() for name in _names_in(path)}
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read the weights: {first_line(error)}") from None

    @property
    def names(self) -> list[str]:
        return list(self._homes)

    def read(self, name: str) -> Tensor:
        """As stored. It maps the file, which costs no memory of our own."""
        path = self._homes[name]
        if path.suffix != ".safetensors":
            return _load_pickled(path)[name]
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _find(self, name: str) -> Path | None:
        checkpoint = self._checkpoint
        found = cached_file(
            checkpoint.source.model,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **checkpoint.location,
        )
        return None if found is None else Path(found)

    def _paths(self) -> list[Path]:
        for name in _NAMES:
            whole = self._find(name)
            if whole is not None:
                return [whole]
            index = self._find(f"{name}.index.json")
            if index is not None:
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                return [self._find(shard) or index.with_name(shard) for shard in sorted(shards)]
        raise NoReference(f"it has no weights that transformers reads ({' or '.join(_NAMES)})")


def _load_pickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_load_pickled(path))
    with safetensors.safe_open(path, "pt") as file:
        return file.keys()
