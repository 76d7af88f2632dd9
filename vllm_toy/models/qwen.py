"""What the towers of Qwen2.5-VL and Qwen3-VL share: merged patches, 2D RoPE and the block.

Their processors lay patches out square by square, each square being the patches that will merge
into one token. A video's frames see only themselves, so each counts as an image.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.towers import Grid
from vllm_toy.integration.towers.patches import recast
from vllm_toy.integration.towers.qwen import GridThw, blocks_of, frames_of
from vllm_toy.models.base import Packing, Replacement, joined
from vllm_toy.models.layers import ImageLayout, PackedAttention, apply_in_chunks


class QwenAttention(nn.Module):
    qkv: nn.Module
    proj: nn.Module
    num_attention_heads_per_partition: int
    hidden_size_per_attention_head: int
    attn: PackedAttention
    interleaved = False

    def forward(self, x: Tensor, cos_sin: Tensor, images: ImageLayout) -> Tensor:
        """Project, rotate and attend. `x` is `[1, N, hidden]` and `cos_sin` `[N, D]`."""
        qkv, _ = self.qkv(x)
        heads = (self.num_attention_heads_per_partition, self.hidden_size_per_attention_head)
        query, key, value = qkv.view(-1, 3, *heads).unbind(1)
        query, key = ops.apply_rotary_emb_vit(query, key, cos_sin, self.interleaved)
        attended = self.attn(query, key, value, images)
        output, _ = self.proj(attended.flatten(1)[None])
        return output


class QwenBlock(nn.Module):
    attn: QwenAttention
    norm1: nn.Module
    mlp: nn.Module
    norm2: nn.Module

    def forward(self, x: Tensor, cos_sin: Tensor, images: ImageLayout) -> Tensor:
        x = x + self.attn(self.norm1(x), cos_sin, images)
        return apply_in_chunks(lambda part: part + self.mlp(self.norm2(part)), x)


def replace_blocks(tower: nn.Module) -> None:
    for stock_block in blocks_of(tower):
        block = recast(stock_block, QwenBlock)
        attention = recast(block.attn, QwenAttention)
        attention.attn = PackedAttention()


@functools.lru_cache(maxsize=8)
def _axis_table(head_size: int, theta: float, length: int) -> Tensor:
    """The cosines and the sines of each position on either axis, `[length, 2, D / 4]`."""
    # Built on the CPU whatever the default device is: an HPU has no float64.
    pairs = head_size // 4
    frequencies = theta ** -(torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
    angles = torch.arange(length, dtype=torch.float64, device="cpu")[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).float()


class QwenReplacement(Replacement):
    pixel_inputs = ("pixel_values", "pixel_values_videos")

    patch_embed: Any
    blocks: Any
    merger: Any
    rotary_pos_emb: Any
    hidden_size: int
    num_heads: int
    spatial_merge_size: int

    @property
    def first_weight(self) -> Tensor:
        return self.patch_embed.proj.weight

    def forward(self, x: Tensor, grid_thw: GridThw, *, encoder_metadata: object = None) -> Tensor:
        """Turn all images' patches, `[N, C * pixels]`, into `[tokens, width]`."""
        if encoder_metadata is not None:
            raise UnsupportedError(f"vllm_toy's {self.family} tower cannot run in a CUDA graph")
        grids = [frame.grid for frame in frames_of(grid_thw)]
        patches = x.split([rows * columns for rows, columns in grids])
        outputs: list[Tensor] = []
        for part in self.passes(grids):
            outputs += self._encode(patches[part], grids[part])
        # The model wants one tensor. This is the only op whose shape follows the true lengths.
        return joined(outputs)

    def _encode(self, patches: Sequence[Tensor], grids: Sequence[Grid]) -> list[Tensor]:
        packing = Packing([len(each) for each in patches], self.pads_images)
        embedded = self.patch_embed(self._normalised(packing.join(patches)))
        tokens = self._run(embedded, grids, packing)
        return packing.split(tokens, self.spatial_merge_size**2)

    def _run(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        """Run one pass, from `[N, hidden]` to `[N / merged patches, width]`."""
        raise NotImplementedError

    def _max_patches(self, max_tokens: Callable[[], int]) -> int:
        return max_tokens() * self.spatial_merge_size**2

    def _run_blank(self, lengths: list[int]) -> None:
        merge = self.spatial_merge_size
        patches = [torch.zeros(n, self.first_weight[0].numel(), device="cpu") for n in lengths]
        self._encode(patches, [(merge, n // merge) for n in lengths])

    def _places(self, grid: Grid) -> Tensor:
        """The row and the column of each patch, `[N, 2]`, in the processor's order."""
        merge = self.spatial_merge_size
        axes = [torch.arange(side, device="cpu") for side in grid]
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
        squares = places.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return squares.transpose(1, 2).reshape(-1, 2)

    def _cos_sin(self, grid: Grid) -> Tensor:
        """An image's RoPE table, `[N, D]`, on the host and in the processor's order."""
        length = 2 ** max(grid).bit_length()  # So that few tables serve all images.
        turns = _axis_table(self.hidden_size // self.num_heads, self.rotary_pos_emb.base, length)
        by_axis = turns.index_select(0, self._places(grid).flatten()).unflatten(0, (-1, 2))
        return by_axis.transpose(1, 2).flatten(1)
