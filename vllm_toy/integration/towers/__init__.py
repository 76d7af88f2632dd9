"""An image's boundaries and positions in a vision tower, by the model's configuration."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from vllm_toy.integration.towers.base import Grid, Tower, TowerLayer
from vllm_toy.integration.towers.pixtral import PixtralTower

__all__ = ["TOWERS", "Grid", "Tower", "TowerLayer", "find_towers", "has_known_tower"]

TOWERS: list[type[Tower]] = [PixtralTower]


def has_known_tower(model_config: Any) -> bool:
    return any(kind.is_in(model_config) for kind in TOWERS)


def find_towers(model: nn.Module) -> Iterator[Tower]:
    for name, module in model.named_modules():
        for kind in TOWERS:
            if kind.fits(module):
                yield kind(name, module)
                break
