"""Says what a run will cost on this machine, and refuses one that cannot fit."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from vllm_toy.errors import ToyError, UnsupportedError
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.device import device_named
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.verification.estimate import (
    Estimate,
    ModelSize,
    RequestSize,
    estimate,
    size_in_words,
    time_in_words,
)
from vllm_toy.verification.launching import PlannedRun
from vllm_toy.verification.machine import capacity_of, free_memory
from vllm_toy.verification.sampled import whole_up_to

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass
class Forecast:
    """Tells the command's user of each run before it starts."""

    device: str  # The reference's.
    say: Callable[[str], None]
    is_judged_here: bool = True

    def announce(self, planned: PlannedRun, folder: Path | None) -> None:
        """State the cost, or raise `UnsupportedError`. `folder` is to hold the recording."""
        try:
            reference = ReferenceModel(Checkpoint(planned.source), planned.formats)
        except ToyError as error:  # The run itself will say what follows from that.
            self.say(f"There is no estimate, because {error}.")
            return
        capacity = capacity_of(device_named(self.device))
        size = size_of(reference, _seems_to_have_a_path(reference))
        cost = estimate(size, planned.requests, planned.is_eager, capacity.flops)
        if self.is_judged_here:
            _require_memory(cost, capacity.free_memory, self.device)
        costs = [
            f"{time_in_words(cost.seconds)} to judge on {capacity.name}",
            f"{size_in_words(cost.memory)} of memory ({size_in_words(capacity.free_memory)} free)",
        ]
        if folder is not None:
            free = _require_disk(cost, folder, "TMPDIR" if self.is_judged_here else "--record")
            costs.append(f"{size_in_words(cost.disk)} of disk ({size_in_words(free)} free)")
        tokens = sum(x.prompt + x.generated for x in planned.requests)
        self.say(f"Expected for {tokens:,} tokens: about {', '.join(costs)}.")


def require_room(
    size: ModelSize,
    requests: Sequence[RequestSize],
    is_eager: bool,
    device: str,
    folder: Path | None,
) -> None:
    """Refuse what cannot fit beside an engine that stays. `folder` is to hold the recording."""
    cost = estimate(size, requests, is_eager, flops=math.inf)
    _require_memory(cost, free_memory(device_named(device)), device)
    if folder is not None:
        _require_disk(cost, folder, "TMPDIR")


def size_of(reference: ReferenceModel, has_path: bool) -> ModelSize:
    """Measure a model. `has_path` says that every layer has one plain attention kernel."""
    config = reference.checkpoint.config.get_text_config()
    modules = reference.modules
    layers = [layer for stack in modules.decoders for layer in modules.stacks[stack].children()]
    vocabulary, hidden = reference.model.get_input_embeddings().weight.shape
    heads = _count(config, "num_attention_heads") or 1
    head_size = _count(config, "head_dim") or hidden // heads
    is_latent = _count(config, "kv_lora_rank") is not None
    kv_heads = 1 if is_latent else _count(config, "num_key_value_heads") or heads
    return ModelSize(
        layers=len(layers),
        hidden=hidden,
        query_width=heads * head_size,
        kv_width=kv_heads * head_size,
        vocabulary=vocabulary,
        parameters=sum(weight.numel() for layer in layers for weight in layer.parameters()),
        active_parameters=reference.active_parameters(),
        peak_weight_bytes=reference.peak_weight_bytes(),
        value_bytes=getattr(torch, reference.formats.dtype).itemsize,
        whole_up_to=whole_up_to(reference, has_path),
    )


def _count(config: object, name: str) -> int | None:
    """Read a size. Some families have one for each layer, and then refuse to give it."""
    try:
        value = getattr(config, name, None)
    except Exception:
        return None
    return value if isinstance(value, int) else None


def _seems_to_have_a_path(reference: ReferenceModel) -> bool:
    """Guess from the configuration what only a running engine knows."""
    config = reference.checkpoint.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= _ATTENTION_LAYERS and _count(config, "kv_lora_rank") is None


def _require_memory(cost: Estimate, free: int, device: str) -> None:
    if cost.least_memory > free:
        other = "a GPU" if device == "cpu" else "the CPU"
        raise UnsupportedError(
            f"the reference needs about {size_in_words(cost.memory)} of memory on {device}, and "
            f"{size_in_words(free)} are free; judge on {other} (--reference-device), or use "
            "--record and judge on a larger machine"
        )


def _require_disk(cost: Estimate, folder: Path, setting: str) -> int:
    """Return the bytes that are free for `folder`, which `setting` moves."""
    disk = shutil.disk_usage(folder)
    if disk.total and cost.least_disk > disk.free:  # Some file systems state no size.
        raise UnsupportedError(
            f"the recording needs about {size_in_words(cost.disk)} of disk, and "
            f"{size_in_words(disk.free)} are free; point {setting} at a larger disk, or send "
            "fewer tokens"
        )
    return disk.free
