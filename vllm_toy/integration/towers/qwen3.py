"""Qwen3-VL's tower, which Qwen3.5 has too. A patch sees its whole frame in every layer."""

from typing import Any

from torch import nn

from vllm_toy.integration.towers.base import is_plain, vision_config_in
from vllm_toy.integration.towers.qwen import QwenTower


def _is_qwen3(config: Any) -> bool:
    return hasattr(config, "num_position_embeddings") and hasattr(config, "spatial_merge_size")


class Qwen3Tower(QwenTower):
    family = "Qwen3-VL"

    @classmethod
    def is_in(cls, model_config: Any) -> bool:
        return _is_qwen3(vision_config_in(model_config.hf_config))

    @classmethod
    def fits(cls, module: nn.Module, config: Any) -> bool:
        return _is_qwen3(config) and is_plain(module, "qwen3_vl", "Qwen3_VisionTransformer")
