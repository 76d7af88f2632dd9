"""What the towers of Qwen2.5-VL and Qwen3-VL share: frames, merged patches and 2D RoPE."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_toy.integration.patching import require
from vllm_toy.integration.protocols import Guard
from vllm_toy.integration.towers.base import (
    Grid,
    ImageFrame,
    LayerListener,
    OnCalls,
    Tower,
    TowerLayer,
    unwrapped,
)
from vllm_toy.oracle.rope.spec import RopeSpec

# For each image or video: its frames, and their rows and columns of patches.
GridThw = Tensor | Sequence[Sequence[int]]

_THETA = 10000.0  # Released configurations do not state it.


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
        """Patches are grouped in squares of these sides, largest first. All go row by row."""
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
