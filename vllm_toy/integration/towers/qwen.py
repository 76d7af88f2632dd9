"""The vision towers of Qwen2.5-VL and Qwen3-VL: frames, merged patches, windows and 2D RoPE."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_toy.integration.patching import require, wrap
from vllm_toy.integration.protocols import Guard
from vllm_toy.integration.towers.base import (
    Grid,
    ImageFrame,
    LayerListener,
    OnCalls,
    Tower,
    TowerCall,
    TowerLayer,
    is_plain,
    unwrapped,
    vision_config_in,
)
from vllm_toy.oracle.rope.spec import RopeSpec

# For each image or video: its frames, and their rows and columns of patches.
GridThw = Tensor | Sequence[Sequence[int]]

_THETA = 10000.0  # Released configurations do not state it.
_GAUDI_TOWER = "Qwen2_5_VisionTransformerStaticShape"


def frames_of(grid_thw: GridThw) -> list[ImageFrame]:
    sizes = grid_thw.tolist() if isinstance(grid_thw, Tensor) else grid_thw
    return [
        ImageFrame((int(rows), int(columns)), item, number)
        for item, (count, rows, columns) in enumerate(sizes)
        for number in range(count)
    ]


def blocks_of(tower: Any) -> list[Any]:
    require(tower, "patch_embed", "blocks", "merger", "rotary_pos_emb", "spatial_merge_size")
    blocks = unwrapped(tower.blocks)
    for block in blocks:
        require(block, "attn", "norm1", "mlp", "norm2")
        require(block.attn, "qkv", "attn", "proj")
        require(block.attn, "num_attention_heads_per_partition", "hidden_size_per_attention_head")
    return blocks


class QwenTower(Tower):
    """What both of Qwen's towers share."""

    @property
    def _head_size(self) -> int:
        return self.config.hidden_size // self.config.num_heads

    def layers(self) -> list[TowerLayer]:
        return [
            TowerLayer(
                name=f"{self.name}.blocks.{index}.attn.attn",
                attention=block.attn,
                num_heads=block.attn.num_attention_heads_per_partition,
                head_size=self._head_size,
                kernel=block.attn.attn,
                projection=block.attn.proj,
            )
            for index, block in enumerate(blocks_of(self.module))
        ]

    def _nested_squares(self) -> list[int]:
        """The sides of the squares that group patches, largest first. All go row by row."""
        return [self.config.spatial_merge_size, 1]

    def row_order(self, grid: Grid) -> Tensor:
        rows, columns = grid
        patches = torch.arange(rows * columns, device="cpu")
        in_call = patches
        for side in reversed(self._nested_squares()):
            square = (patches // columns // side) * columns + patches % columns // side
            in_call = in_call[square[in_call].argsort(stable=True)]
        return in_call.argsort()

    def rope(self, grids: Sequence[Grid]) -> RopeSpec:
        stated = getattr(self.config, "rope_parameters", None) or {}
        theta = float(stated.get("rope_theta", _THETA))
        pairs = self._head_size // 4
        # The spec deals frequencies to rows and columns in turn. Here both get all of them.
        inv_freq = tuple(theta ** -(index // 2 / pairs) for index in range(2 * pairs))
        return RopeSpec(grids=tuple(grids), theta=theta, interleaved=False, inv_freq=inv_freq)

    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        def announce(tower: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
            grid_thw = args[1] if len(args) > 1 else kwargs["grid_thw"]
            return on_calls(self._calls(frames_of(grid_thw)))

        self.module.register_forward_pre_hook(guard(announce), with_kwargs=True)

    def follow_layer(self, layer: TowerLayer, guard: Guard, listener: LayerListener) -> None:
        self._follow_projections(layer.attention.get_submodule("qkv"), layer, guard, listener)
        if layer.kernel is not None:
            return self._follow_kernel(layer.kernel, guard, listener)

        @guard
        def after_rotation(module: nn.Module, args: object, rotated: Tensor) -> object:
            return listener.on_rotated(*rotated.unbind())  # [2, N, H, D]

        layer.attention.get_submodule("apply_rotary_emb").register_forward_hook(after_rotation)


class Qwen25Tower(QwenTower):
    """Qwen2.5-VL's tower, vLLM's and vllm-gaudi's. Most of its layers attend within windows."""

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
        return is_described and is_plain(
            module, "qwen2_5_vl", "Qwen2_5_VisionTransformer", _GAUDI_TOWER
        )

    @property
    def _is_gaudi_tower(self) -> bool:
        return type(self.module).__name__ == _GAUDI_TOWER

    @property
    def _window_side(self) -> int:
        """A window's side in patches. A window holds whole tokens."""
        merge = self.config.spatial_merge_size
        return self.config.window_size // (self.config.patch_size * merge) * merge

    def layers(self) -> list[TowerLayer]:
        return [
            layer._replace(
                has_windows=index not in self.config.fullatt_block_indexes,
                # vllm-gaudi's attention has this child too, but never calls it.
                kernel=None if self._is_gaudi_tower else layer.kernel,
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
        if not self._is_gaudi_tower:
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


def _is_qwen3(config: Any) -> bool:
    return hasattr(config, "num_position_embeddings") and hasattr(config, "spatial_merge_size")


class Qwen3Tower(QwenTower):
    """Qwen3-VL's tower, which Qwen3.5 has too. A patch sees its whole frame in every layer."""

    family = "Qwen3-VL"

    @classmethod
    def is_in(cls, model_config: Any) -> bool:
        return _is_qwen3(vision_config_in(model_config.hf_config))

    @classmethod
    def fits(cls, module: nn.Module, config: Any) -> bool:
        return _is_qwen3(config) and is_plain(module, "qwen3_vl", "Qwen3_VisionTransformer")
