"""Pixtral's tower: from images to packed or padded patches, through the blocks, and back."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from vllm_toy import ops
from vllm_toy.integration.towers import Grid
from vllm_toy.integration.towers.pixtral import Geometry
from vllm_toy.models.layers import Images
from vllm_toy.ops import hpu
from vllm_toy.ops.buckets import bucket_for, buckets_up_to
from vllm_toy.ops.interface import backend_for
from vllm_toy.ops.transfer import to_device

# Turns the hidden states that were kept, each [1, N, hidden], into the tower's output.
Select = Callable[[list[Tensor]], Tensor]

_rope_table = functools.lru_cache(maxsize=4)(ops.precompute_freqs_real_2d)


def _joined(parts: list[Tensor]) -> Tensor:
    """Even a single part would be copied, which on an HPU is one more graph to compile."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Tower(nn.Module):
    patch_conv: nn.Conv2d  # vLLM's own class, of which only the weight is used.
    ln_pre: nn.Module
    transformer: Any
    geometry: Geometry

    @property
    def pads_images(self) -> bool:
        return backend_for(self.patch_conv.weight.device).STATIC_SHAPES

    def passes(self, grids: Sequence[Grid]) -> list[slice]:
        """Which images go through the blocks together."""
        limit = backend_for(self.patch_conv.weight.device).MAX_PATCHES
        starts = [0]
        patches = 0
        for index, (rows, columns) in enumerate(grids):
            if index and limit is not None and patches + rows * columns > limit:
                starts.append(index)
                patches = 0
            patches += rows * columns
        return [slice(*ends) for ends in itertools.pairwise([*starts, len(grids)])]

    def encode(self, images: Sequence[Tensor], select: Select | None = None) -> tuple[Tensor, ...]:
        """Turn `[C, height, width]` images into one `[patches, hidden]` tensor each."""
        grids = self.geometry.grids(images)
        outputs: list[Tensor] = []
        for part in self.passes(grids):
            patches = _joined(list(map(self._patches, images[part], grids[part])))
            cos_sin = _joined([self._cos_sin(grid) for grid in grids[part]])
            lengths = [rows * columns for rows, columns in grids[part]]
            if self.pads_images:
                outputs.append(self._run_padded(patches, cos_sin, select))
            else:
                outputs += self._run(patches, cos_sin, lengths, select).split(lengths)
        return tuple(outputs)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile every bucket now, so that no request has to wait for one."""
        buckets = buckets_up_to(self.geometry.max_side**2)
        weight = self.patch_conv.weight
        config = torch._dynamo.config
        # Past these limits torch stops compiling a function, and only logs a warning.
        config.recompile_limit += 2 * len(buckets)
        config.accumulated_recompile_limit += 2 * len(buckets)
        # From the second size on, torch may switch to one graph for all sizes. The first needs
        # its turn on that graph too.
        sizes = [*buckets, buckets[0]]
        for size in tqdm(sizes, desc="Warming up Pixtral's buckets", unit="bucket"):
            table = torch.zeros(size, self.geometry.head_size, dtype=torch.float32, device="cpu")
            self._run_padded(weight.new_zeros(size, weight[0].numel()), table, None)

    def _patches(self, image: Tensor, grid: Grid) -> Tensor:
        """`[patches, C * patch_size ** 2]`, row by row."""
        rows, columns = grid
        size = self.geometry.patch_size
        weight = self.patch_conv.weight
        cropped = to_device(image, weight.device)[:, : rows * size, : columns * size]
        tiles = cropped.unflatten(2, (columns, size)).unflatten(1, (rows, size))
        patches = tiles.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)
        # From vLLM 0.35 on, some models leave it to the tower to normalise raw pixels.
        normalise = getattr(self, "input_norm", None)
        return patches.to(weight.dtype) if normalise is None else normalise(patches, weight.dtype)

    def _cos_sin(self, grid: Grid) -> Tensor:
        geometry = self.geometry
        rows, columns = grid
        side = max(geometry.max_side, rows, columns)
        table = _rope_table(geometry.head_size, side, side, geometry.theta)
        return table[:rows, :columns].flatten(0, 1)

    def _run_padded(self, patches: Tensor, cos_sin: Tensor, select: Select | None) -> Tensor:
        count = len(patches)
        size = bucket_for(count)
        is_real = (torch.arange(size, device="cpu") < count).to(patches.device)
        padding = (0, 0, 0, size - count)
        patches = F.pad(patches, padding)
        cos_sin = F.pad(cos_sin, padding)
        return self._run(patches, cos_sin, is_real, select)[:count]

    def _run(
        self, patches: Tensor, cos_sin: Tensor, images: Images, select: Select | None
    ) -> Tensor:
        cos_sin = to_device(cos_sin, patches.device)
        # With its stride equal to its kernel, the convolution is a matrix product.
        kernel = self.patch_conv.weight.flatten(1)
        states = [self.ln_pre(F.linear(patches, kernel)[None])]
        for block in self.transformer.layers:
            if self.pads_images:
                hpu.end_graph()
            # Only `select` needs the earlier states, so otherwise each is freed at once.
            states.append(block(states[-1] if select else states.pop(), cos_sin, images))
        if self.pads_images:
            hpu.end_graph()
        output = select(states) if select else states[-1]
        return output[0]
