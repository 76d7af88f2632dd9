"""An image's boundaries and positions in a vision tower, by the model's configuration.

Each family's tower is a subclass of `Tower`, and has a line in `TOWERS`.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from vllm_toy.integration.towers.base import (
    Grid,
    ImageFrame,
    Tower,
    TowerCall,
    TowerLayer,
    vision_config_in,
)
from vllm_toy.integration.towers.pixtral import PixtralTower
from vllm_toy.integration.towers.qwen import Qwen3Tower, Qwen25Tower
from vllm_toy.integration.towers.siglip import SiglipTower

__all__ = [
    "TOWERS",
    "Grid",
    "ImageFrame",
    "Tower",
    "TowerCall",
    "TowerLayer",
    "find_towers",
    "has_known_tower",
]

TOWERS: list[type[Tower]] = [PixtralTower, Qwen25Tower, Qwen3Tower, SiglipTower]


def has_known_tower(model_config: Any) -> bool:
    """Whether a model that is yet to be loaded will have one of `TOWERS`."""
    return any(kind.is_in(model_config) for kind in TOWERS)


def find_towers(model: nn.Module) -> Iterator[Tower]:
    config = vision_config_in(getattr(model, "config", None))
    for name, module in model.named_modules():
        for kind in TOWERS:
            if kind.fits(module, config):
                yield kind(name, module, config)
                break
