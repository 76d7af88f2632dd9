"""Qwen3-VL's tower: learnt positions, stretched over each image, and features from inner layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.models import qwen3_vl as stock

from vllm_toy.integration.towers import Grid
from vllm_toy.integration.towers.patches import recast
from vllm_toy.models import qwen
from vllm_toy.models.base import Packing
from vllm_toy.models.generic import replace_gelus
from vllm_toy.ops.portable import to_device


class Qwen3Replacement(qwen.QwenReplacement, stock.Qwen3_VisionTransformer):
    family = "Qwen3-VL"

    pos_embed: nn.Embedding
    num_grid_per_side: int  # Of `pos_embed`.
    deepstack_visual_indexes: Sequence[int]
    deepstack_merger_list: nn.ModuleList

    def _run(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        device = embedded.device
        cos_sin = to_device(packing.join([self._cos_sin(grid) for grid in grids]), device)
        images = packing.images(device)
        x = (embedded + self._positions(grids, packing))[None]
        inner = []
        for index, block in enumerate(self.blocks):
            self._end_graph()
            x = block(x, cos_sin, images)
            if index in self.deepstack_visual_indexes:
                merger = self.deepstack_merger_list[self.deepstack_visual_indexes.index(index)]
                inner.append(merger(x))
        self._end_graph()
        return torch.cat([self.merger(x), *inner], dim=1)

    def _positions(self, grids: Sequence[Grid], packing: Packing) -> Tensor:
        """Position embeddings, `[N, hidden]`: each blends four entries of a square table."""
        table = self.pos_embed.weight
        corners = [self._corners(grid) for grid in grids]
        entries = to_device(packing.join([entries for entries, _ in corners]), table.device)
        shares = to_device(packing.join([shares for _, shares in corners]), table.device)
        if not self.has_static_shapes:
            shares = shares.to(table.dtype)
            return F.embedding_bag(entries, table, per_sample_weights=shares, mode="sum")
        # Plain ops, which every release of Habana's bridge has.
        blend = F.embedding(entries[:, 0], table) * shares[:, :1]
        for corner in range(1, 4):
            blend += F.embedding(entries[:, corner], table) * shares[:, corner, None]
        return blend.to(table.dtype)

    def _corners(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Each patch's entries of the table, and their shares. Both are `[N, 4]`, on the host."""
        side = self.num_grid_per_side
        # The image's corners lie on the table's.
        steps = [(side - 1) / max(1, length - 1) for length in grid]
        places = self._places(grid) * torch.tensor(steps, dtype=torch.float32, device="cpu")
        before = places.floor()
        beyond = places - before
        # [N, 2 axes, 2 neighbours]
        neighbours = torch.stack([before, before + 1], dim=-1).long().clamp(max=side - 1)
        nearness = torch.stack([1 - beyond, beyond], dim=-1)
        entries = side * neighbours[:, 0, :, None] + neighbours[:, 1, None, :]
        shares = nearness[:, 0, :, None] * nearness[:, 1, None, :]
        return entries.flatten(1), shares.flatten(1)


def replace_tower(tower: nn.Module) -> Qwen3Replacement:
    """Turn vLLM's tower into ours, in place, and return it."""
    qwen.replace_blocks(tower)
    replace_gelus(tower)
    return recast(tower, Qwen3Replacement)
