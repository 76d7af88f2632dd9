"""Keeps a vision tower out of vllm-gaudi's compiled regions, where hooks would be traced."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy.integration.graphs import has_gaudi_graphs
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.towers import find_towers
from vllm_toy.log import logger


def _has_vision_attention(region: nn.Module, model: nn.Module) -> bool:
    if any(isinstance(module, MMEncoderAttention) for module in region.modules()):
        return True
    return any(region in set(tower.module.modules()) for tower in find_towers(model))


def leave_towers_uncompiled(worker: Worker) -> None:
    """Call before the model is loaded."""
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
