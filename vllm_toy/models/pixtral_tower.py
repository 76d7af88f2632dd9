"""Pixtral's tower: from images to packed or padded patches, through the blocks, and back.

`pixtral.py` joins it to vLLM's classes, so that this module runs without vLLM.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.integration.towers import Grid
from vllm_toy.integration.towers.pixtral import Geometry
from vllm_toy.models.base import Packing, Replacement
from vllm_toy.ops.cpu import compute_dtype
from vllm_toy.ops.portable import to_device

# Turns the hidden states that were kept, each [1, N, hidden], into the tower's output.
Select = Callable[[list[Tensor]], Tensor]

_rope_table = functools.lru_cache(maxsize=4)(ops.precompute_freqs_real_2d)


class PixtralReplacement(Replacement):
    family = "Pixtral"
    pixel_inputs = ("images", "pixel_values")

    patch_conv: nn.Conv2d  # vLLM's own class, of which only the weight is used.
    ln_pre: nn.Module
    transformer: Any
    geometry: Geometry

    @property
    def first_weight(self) -> Tensor:
        return self.patch_conv.weight

    def encode(self, images: Sequence[Tensor], select: Select | None = None) -> tuple[Tensor, ...]:
        """Turn `[C, height, width]` images into one `[patches, hidden]` tensor each."""
        grids = self.geometry.grids(images)
        outputs: list[Tensor] = []
        for part in self.passes(grids):
            patches = list(map(self._patches, images[part], grids[part]))
            tables = [self._cos_sin(grid) for grid in grids[part]]
            outputs += self._run(patches, tables, select)
        return tuple(outputs)

    def _max_patches(self, max_tokens: Callable[[], int]) -> int:
        return self.geometry.max_side**2

    def _run_blank(self, lengths: list[int]) -> None:
        patch_width = self.first_weight[0].numel()
        head_size = self.geometry.head_size
        patches = [torch.zeros(n, patch_width, device="cpu") for n in lengths]
        tables = [torch.zeros(n, head_size, dtype=torch.float32, device="cpu") for n in lengths]
        self._run(patches, tables, None)

    def _patches(self, image: Tensor, grid: Grid) -> Tensor:
        """Cut an image into `[patches, C * patch_size ** 2]`, row by row."""
        rows, columns = grid
        size = self.geometry.patch_size
        if not self.pads_images:  # Otherwise the device meets no image before it is padded.
            image = to_device(image, self.first_weight.device)
        cropped = image[:, : rows * size, : columns * size]
        tiles = cropped.unflatten(2, (columns, size)).unflatten(1, (rows, size))
        return tiles.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)

    def _cos_sin(self, grid: Grid) -> Tensor:
        geometry = self.geometry
        rows, columns = grid
        side = max(geometry.max_side, rows, columns)
        table = _rope_table(geometry.head_size, side, side, geometry.theta)
        return table[:rows, :columns].flatten(0, 1)

    def _embed(self, patches: Tensor) -> Tensor:
        """Embed patches by a matrix product: the convolution's stride equals its kernel."""
        dtype = compute_dtype(patches.dtype) if patches.is_cpu else patches.dtype
        weight = self.first_weight.flatten(1)
        return F.linear(patches.to(dtype), weight.to(dtype)).to(patches.dtype)

    def _run(
        self, patches: list[Tensor], tables: list[Tensor], select: Select | None
    ) -> list[Tensor]:
        """Run one pass, with one entry of `patches` and of `tables` for each image."""
        device = self.first_weight.device
        packing = Packing([len(each) for each in patches], self.pads_images)
        cos_sin = to_device(packing.join(tables), device)
        images = packing.images(device)
        embedded = self._embed(self._normalised(packing.join(patches)))
        states = [self.ln_pre(embedded[None])]
        del embedded
        for block in self.transformer.layers:
            self._end_graph()
            # Only `select` needs the earlier states, so otherwise each is freed at once.
            states.append(block(states[-1] if select else states.pop(), cos_sin, images))
        self._end_graph()
        output = select(states) if select else states[-1]
        return packing.split(output[0])
