"""Qwen2.5-VL's tower. Most layers attend within windows, so tokens go through window by window."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.models import qwen2_5_vl as stock
from vllm.model_executor.models.utils import cast_overflow_tensors

from vllm_toy.integration.towers import Grid
from vllm_toy.integration.towers.patches import recast
from vllm_toy.integration.towers.qwen import GridThw
from vllm_toy.models import qwen
from vllm_toy.models.base import Packing
from vllm_toy.models.layers import ImageLayout, PaddedWindows
from vllm_toy.ops import hpu
from vllm_toy.ops.portable import to_device


class _Tiling(NamedTuple):
    tokens: Tensor  # The numbers of an image's tokens, window by window.
    lengths: list[int]  # Of the windows, in patches.


class Qwen25Replacement(qwen.QwenReplacement, stock.Qwen2_5_VisionTransformer):
    family = "Qwen2.5-VL"

    window_size: int  # In pixels.
    patch_size: int
    fullatt_block_indexes: Sequence[int]

    def get_image_embeds(
        self, pixel_values: Tensor, grid_thw: GridThw, vision_buckets: object
    ) -> Tensor:
        """Run the tower. vllm-gaudi's model calls this in place of `forward`."""
        return self(pixel_values, grid_thw)

    @property
    def _window_side(self) -> int:
        """The side of a window, in tokens."""
        return self.window_size // self.patch_size // self.spatial_merge_size

    def _run(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        device = embedded.device
        tilings = [self._tiling(grid) for grid in grids]
        order = self._order(tilings, packing)
        tables = packing.join([self._cos_sin(grid) for grid in grids])
        cos_sin = to_device(self._reordered(tables, order), device)
        whole = packing.images(device)
        windows = self._windows(tilings, packing, whole)

        x = self._reordered(embedded, to_device(order, device))[None]
        for index, block in enumerate(self.blocks):
            self._end_graph()
            x = block(x, cos_sin, whole if index in self.fullatt_block_indexes else windows)
        self._end_graph()
        if x.dtype == torch.float16:  # As vLLM does: the last block can overflow.
            x = cast_overflow_tensors(x)
        return self.merger(x).index_select(0, to_device(order.argsort(), device))

    def _tiling(self, grid: Grid) -> _Tiling:
        merge = self.spatial_merge_size
        rows, columns = (side // merge for side in grid)
        numbers = torch.arange(rows * columns, device="cpu").view(rows, columns)
        side = self._window_side
        whole_width = columns - columns % side
        pieces = []
        lengths = []
        for band in numbers.split(side):
            # The band's whole windows, and then what the right edge leaves of one more.
            whole = band[:, :whole_width].reshape(len(band), columns // side, side).transpose(0, 1)
            pieces += [whole.flatten(), band[:, whole_width:].flatten()]
            widths = [side] * (columns // side) + [columns % side]
            lengths += [len(band) * width * merge**2 for width in widths if width]
        return _Tiling(torch.cat(pieces), lengths)

    def _order(self, tilings: Sequence[_Tiling], packing: Packing) -> Tensor:
        """The tokens of a whole pass, window by window. Padding stays where it is."""
        merged = self.spatial_merge_size**2
        order = torch.arange(sum(packing.slots) // merged, device="cpu")
        for place, tiling in zip(packing.split(order, merged), tilings, strict=True):
            place.copy_(place.index_select(0, tiling.tokens))
        return order

    @staticmethod
    def _reordered(x: Tensor, order: Tensor) -> Tensor:
        """Reorder `x`, which has a row for each patch, by `order`, which lists tokens."""
        return x.reshape(len(order), -1).index_select(0, order).view(x.shape)

    def _windows(
        self, tilings: Sequence[_Tiling], packing: Packing, whole: ImageLayout
    ) -> ImageLayout:
        lengths = [length for tiling in tilings for length in tiling.lengths]
        if not isinstance(whole, Tensor):
            return lengths
        ends = torch.tensor(lengths, device="cpu").cumsum(0)
        numbers = torch.bucketize(torch.arange(sum(lengths), device="cpu"), ends, right=True)
        by_row = packing.join(numbers.split(list(packing.lengths)), filler=-1)
        longest = (self._window_side * self.spatial_merge_size) ** 2
        return PaddedWindows(whole, hpu.window_mask(by_row, longest).to(whole.device))


def replace_tower(tower: nn.Module) -> Qwen25Replacement:
    """Turn vLLM's tower into ours, in place, and return it."""
    qwen.replace_blocks(tower)
    return recast(tower, Qwen25Replacement)
