"""SigLIP's tower, as in Gemma 3, and its copy in Idefics 3 and SmolVLM. All tiles have one size.

Many models reach into these towers, so every module keeps vLLM's arguments and results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.idefics2_vision_model import Idefics2VisionTransformer
from vllm.model_executor.models.siglip import SiglipVisionTransformer

from vllm_toy import ops
from vllm_toy.integration.towers.patches import recast
from vllm_toy.integration.towers.siglip import blocks_of, grids_of
from vllm_toy.models.base import Replacement, joined
from vllm_toy.models.generic import replace_gelus
from vllm_toy.models.layers import apply_in_chunks


class TileAttention(nn.Module):
    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend within each tile. Tensors and the result are `[B, L, H * D]`."""
        tiles, length, _ = query.shape
        q, k, v = (x.reshape(tiles * length, -1, self.head_size) for x in (query, key, value))
        return ops.packed_attention(q, k, v, [length] * tiles).reshape(query.shape)


class ChunkedMLP(nn.Module):
    fc1: nn.Module
    activation_fn: nn.Module
    fc2: nn.Module

    def forward(self, hidden_states: Tensor) -> Tensor:
        return apply_in_chunks(self._step, hidden_states)

    def _step(self, x: Tensor) -> Tensor:
        wide, _ = self.fc1(x)
        output, _ = self.fc2(self.activation_fn(wide))
        return output


class TiledReplacement(Replacement):
    """A tower that runs vLLM's own `forward` on a few tiles at a time."""

    family = "SigLIP"

    config: Any
    embeddings: Any

    @property
    def first_weight(self) -> Tensor:
        return self.embeddings.patch_embedding.weight

    @property
    def pads_images(self) -> bool:
        return False

    def _in_passes(self, pixel_values: Tensor, run: Callable[[slice], Tensor]) -> Tensor:
        outputs = []
        for part in self.passes(grids_of(pixel_values, self.config.patch_size)) or [slice(0)]:
            outputs.append(run(part))
            self._end_graph()
        # The model wants one tensor. This is the only op whose shape follows the number of tiles.
        return joined(outputs)

    def _sizes(self, max_tokens: Callable[[], int]) -> list[int]:
        return [(self.config.image_size // self.config.patch_size) ** 2]

    def _run_blank(self, lengths: list[int]) -> None:
        weight = self.first_weight
        side = self.config.image_size
        self(weight.new_zeros(len(lengths), weight.shape[1], side, side))


class SiglipReplacement(TiledReplacement, SiglipVisionTransformer):
    def forward(self, pixel_values: Tensor, **options: object) -> Tensor:
        stock = super().forward
        return self._in_passes(pixel_values, lambda part: stock(pixel_values[part], **options))


class IdeficsReplacement(TiledReplacement, Idefics2VisionTransformer):
    def forward(
        self,
        pixel_values: Tensor,
        patch_attention_mask: Tensor | None = None,
        tgt_sizes: Tensor | None = None,
        **options: object,
    ) -> Tensor:
        """Run vLLM's tower a few tiles at a time. Every tensor has one entry for each tile."""
        stock = super().forward
        if self.has_static_shapes:
            patch_attention_mask = self._mask_on_host(pixel_values, patch_attention_mask)
        options |= {"patch_attention_mask": patch_attention_mask, "tgt_sizes": tgt_sizes}

        def run(part: slice) -> Tensor:
            of_part = {name: x[part] for name, x in options.items() if isinstance(x, Tensor)}
            return stock(pixel_values[part], **options | of_part)

        return self._in_passes(pixel_values, run)

    def _mask_on_host(self, pixel_values: Tensor, mask: Tensor | None) -> Tensor:
        """The patch mask on the CPU, since vLLM 0.26 reads it several times for each tile."""
        if mask is not None:
            return mask.cpu()
        rows, columns = (side // self.config.patch_size for side in pixel_values.shape[-2:])
        return torch.ones(len(pixel_values), rows, columns, dtype=torch.bool, device="cpu")


def replace_tower(tower: nn.Module) -> TiledReplacement:
    """Turn vLLM's tower into ours, in place, and return it."""
    for block in blocks_of(tower):
        attention = block.self_attn
        attention.attn = TileAttention(attention.head_dim)
        recast(block.mlp, ChunkedMLP)
    replace_gelus(tower)
    is_siglip = isinstance(tower, SiglipVisionTransformer)
    return recast(tower, SiglipReplacement if is_siglip else IdeficsReplacement)
