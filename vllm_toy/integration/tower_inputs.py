"""What a tower that pads its images needs from vllm-gaudi's runner."""

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Worker

# A batch of inputs: its modality, its number of items, and the model's keywords.
_Batch = tuple[str, int, dict[str, Any]]


def keep_on_host(worker: Worker, names: Collection[str]) -> None:
    """Make the runner hand these inputs to the model without moving them to the device.

    There each image's size would be a new shape for the ops that cut and pad it.
    """

    def batches(
        original: Callable[..., Iterator[_Batch]],
        mm_kwargs: list[tuple[str, Any]],
        *,
        device: torch.device,
        **options: object,
    ) -> Iterator[_Batch]:
        # vLLM itself keeps some fields on the host, such as the sizes of images.
        fields = (field for _, item in mm_kwargs for field in item.items())
        staying = {name for name, entry in fields if entry.field.keep_on_cpu} | set(names)
        for modality, count, keywords in original(mm_kwargs, device=None, **options):
            moving = {name: x for name, x in keywords.items() if name not in staying}
            moved = tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), moving)
            yield modality, count, keywords | moved

    home = sys.modules[type(worker.model_runner).__module__]
    wrap(home, "group_mm_kwargs_by_modality", batches, "mm_kwargs")


def max_image_tokens(config: VllmConfig) -> int:
    """How many tokens the model's processor can make of one image, or of one frame."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    by_modality = MultiModalBudget(config, MULTIMODAL_REGISTRY).mm_max_toks_per_item
    tokens = by_modality.get("image") or by_modality.get("video", 1)
    return min(tokens, config.model_config.max_model_len)
