"""Qwen2.5-VL's tower, vLLM's and vllm-gaudi's. Most of its layers attend within windows."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Guard
from vllm_toy.integration.towers.base import (
    Grid,
    OnCalls,
    TowerCall,
    TowerLayer,
    is_plain,
    vision_config_in,
)
from vllm_toy.integration.towers.qwen import GridThw, QwenTower, frames_of

_GAUDIS = "Qwen2_5_VisionTransformerStaticShape"


class Qwen25Tower(QwenTower):
    family = "Qwen2.5-VL"

    def __init__(self, name: str, module: nn.Module, config: Any) -> None:
        super().__init__(name, module, config)
        self._announcements: list[Callable[[GridThw], None]] = []  # One for each layer's tap.

    @classmethod
    def is_in(cls, model_config: Any) -> bool:
        return hasattr(vision_config_in(model_config.hf_config), "fullatt_block_indexes")

    @classmethod
    def fits(cls, module: nn.Module, config: Any) -> bool:
        is_described = hasattr(config, "fullatt_block_indexes")
        return is_described and is_plain(module, "qwen2_5_vl", "Qwen2_5_VisionTransformer", _GAUDIS)

    @property
    def _is_gaudis(self) -> bool:
        return type(self.module).__name__ == _GAUDIS

    @property
    def _window_side(self) -> int:
        """In patches. A window holds whole tokens."""
        merge = self.config.spatial_merge_size
        return self.config.window_size // (self.config.patch_size * merge) * merge

    def layers(self) -> list[TowerLayer]:
        return [
            layer._replace(
                has_windows=index not in self.config.fullatt_block_indexes,
                # vllm-gaudi's attention has this child too, but never calls it.
                kernel=None if self._is_gaudis else layer.kernel,
            )
            for index, layer in enumerate(super().layers())
        ]

    def seq_lens(self, layer: TowerLayer, grid: Grid) -> list[int]:
        if not layer.has_windows:
            return super().seq_lens(layer, grid)
        rows, columns = grid
        side = self._window_side
        return [
            min(side, rows - top) * min(side, columns - left)
            for top in range(0, rows, side)
            for left in range(0, columns, side)
        ]

    def _nested_squares(self) -> list[int]:
        return [self._window_side, *super()._nested_squares()]

    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        if not self._is_gaudis:
            return super().follow_images(guard, on_calls)

        @guard
        def announce(grid_thw: GridThw) -> object:
            # It takes one image or video at a time, with padding at the end.
            by_item = itertools.groupby(frames_of(grid_thw), key=lambda frame: frame.item)
            return on_calls([TowerCall(list(frames)) for _, frames in by_item])

        def embed(
            original: Callable[..., Tensor],
            pixel_values: Tensor,
            grid_thw: GridThw,
            vision_buckets: object,
        ) -> Tensor:
            for each in self._announcements:
                each(grid_thw)
            return original(pixel_values, grid_thw, vision_buckets)

        self._announcements.append(announce)
        wrap(self.module, "get_image_embeds", embed, "pixel_values", "grid_thw", "vision_buckets")
