"""Tells two checkpoints apart in a moment, wherever they lie and however they are sharded."""

import hashlib
import json
import math

import torch

from vllm_toy.reference.checkpoint import Checkpoint, read_json
from vllm_toy.reference.source import NoReference

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OF_THE_COPY = ("_name_or_path", "transformers_version")
_MAX_TENSORS = 1024
_RUNS = 4  # Of each tensor. Each costs one read of a disk.
_RUN_LENGTH = 64


def fingerprint(checkpoint: Checkpoint) -> dict[str, str]:
    """Hash the configuration, and a sample of the weights as they are stored.

    Recordings keep the result, so a change to how it is computed makes the old ones unreadable.
    """
    return {"configuration": _of_configuration(checkpoint), "weights": _of_weights(checkpoint)}


def _of_configuration(checkpoint: Checkpoint) -> str:
    name = "params.json" if checkpoint.is_mistral_format else "config.json"
    paths = [checkpoint.config_repository.find(name)]
    has_tower = checkpoint.has_vision_tower or checkpoint.has_audio_tower
    if has_tower and not checkpoint.is_mistral_format:
        paths += map(checkpoint.repository.find, _PROCESSOR_FILES)
    files = [read_json(path) for path in paths if path is not None]
    settings = [{key: x for key, x in file.items() if key not in _OF_THE_COPY} for file in files]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _of_weights(checkpoint: Checkpoint) -> str:
    try:
        tensors = checkpoint.files
    except NoReference:  # Only vLLM can read them, so nothing is judged by them.
        return ""
    names = sorted(tensors)
    digest = hashlib.sha256(json.dumps(names).encode())
    # In the order of their hashes, so that the sample favours no kind of tensor.
    chosen = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[:_MAX_TENSORS]
    for name in sorted(chosen):
        tensor = tensors[name]
        digest.update(json.dumps(list(tensor.shape)).encode())
        values = tensor.reshape(-1)
        for start in range(0, len(values), max(1, math.ceil(len(values) / _RUNS))):
            run = values[start : start + _RUN_LENGTH].contiguous()
            digest.update(run.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
