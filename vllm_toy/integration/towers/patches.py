"""Changes a loaded model and its runner, so that towers can be replaced and tapped."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import has_gaudi_graphs
from vllm_toy.integration.patching import require, wrap
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.towers import find_towers
from vllm_toy.log import logger

Ours = TypeVar("Ours", bound=nn.Module)
# A batch of inputs: its modality, its number of items, and the model's keywords.
_InputBatch = tuple[str, int, dict[str, Any]]


def recast(module: nn.Module, kind: type[Ours]) -> Ours:
    """Make `module` an instance of `kind`, in place. It keeps its parameters and children."""
    module.__class__ = kind
    return cast(Ours, module)


def reroute_encoder_attention(model: nn.Module, attend: Callable[..., Tensor]) -> int:
    """Make each plain `MMEncoderAttention` call `attend(layer, ...)`, and return their number."""
    from vllm.model_executor.layers.attention import MMEncoderAttention

    layers: list[Any] = [module for module in model.modules() if type(module) is MMEncoderAttention]
    for layer in layers:
        require(layer, "_forward_method")
        layer._forward_method = functools.partial(attend, layer)
    return len(layers)


def keep_on_host(worker: Worker, names: Collection[str]) -> None:
    """Make vllm-gaudi's runner hand these inputs to the model without moving them to the device.

    On the device, each image's size would be a new shape for the ops that cut and pad it.
    """

    def batches(
        original: Callable[..., Iterator[_InputBatch]],
        mm_kwargs: list[tuple[str, Any]],
        *,
        device: torch.device,
        **options: object,
    ) -> Iterator[_InputBatch]:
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


def _has_vision_attention(region: nn.Module, model: nn.Module) -> bool:
    from vllm.model_executor.layers.attention import MMEncoderAttention

    if any(isinstance(module, MMEncoderAttention) for module in region.modules()):
        return True
    return any(region in set(tower.module.modules()) for tower in find_towers(model))


def leave_towers_uncompiled(worker: Worker) -> None:
    """Keep vision towers out of vllm-gaudi's compiled regions, where hooks would be traced.

    Call it before the model is loaded.
    """
    if not has_gaudi_graphs(worker.vllm_config):
        return
    if not worker.vllm_config.model_config.is_multimodal_model:
        return
    left: list[nn.Module] = []

    def compile_region(original: Callable[..., None], model: Any, name: str, module: Any) -> None:
        is_module = isinstance(module, nn.Module)
        if not (is_module and _has_vision_attention(module, worker.model_runner.model)):
            original(model, name, module)
            return
        if not left:
            logger.warning(
                "Shadow mode leaves the vision tower uncompiled, since compiled blocks would skip "
                "its taps. The shadow budget does not include this slowdown."
            )
        left.append(module)

    wrap(worker.model_runner, "_compile_region", compile_region, "model", "name", "module")
