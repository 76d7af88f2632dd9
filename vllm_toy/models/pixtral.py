"""Turns the Pixtral towers of a loaded model into ours, in place.

Changing classes after loading, instead of registering a model, keeps every parameter, prefix,
shard and quantisation method as vLLM made it. It serves every architecture that holds a tower,
and does not depend on whether vllm-gaudi registered its Pixtral before or after us.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models import pixtral as stock
from vllm.model_executor.models.vision import resolve_visual_encoder_outputs

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.towers.patches import recast
from vllm_toy.integration.towers.pixtral import blocks_of, geometry_of
from vllm_toy.models.layers import PackedAttention, PixtralAttention, PixtralBlock
from vllm_toy.models.pixtral_tower import PixtralReplacement


class MistralTower(PixtralReplacement, stock.VisionTransformer):
    """The tower of a checkpoint in Mistral's format."""

    def forward(self, images: list[Tensor]) -> tuple[Tensor, ...]:
        return self.encode(images)


class HFTower(PixtralReplacement, stock.PixtralHFVisionModel):
    """The tower of a checkpoint in transformers' format."""

    config: Any

    def forward(
        self,
        pixel_values: list[Tensor],
        *,
        select_layers: list[int] | None = None,
        feature_select_strategy: object = None,
    ) -> tuple[Tensor, ...]:
        if feature_select_strategy not in (None, "full"):
            raise UnsupportedError(
                f"Pixtral has no class token, so vision_feature_select_strategy must be 'full', "
                f"not {feature_select_strategy!r}"
            )

        def select(states: list[Tensor]) -> Tensor:
            depth = self.config.num_hidden_layers
            return resolve_visual_encoder_outputs(
                states, None, select_layers=select_layers, max_possible_layers=depth
            )

        return self.encode(pixel_values, None if select_layers is None else select)


def replace_tower(tower: nn.Module) -> PixtralReplacement:
    """Turn vLLM's tower into ours, in place, and return it."""
    if isinstance(tower, PixtralReplacement):
        return tower
    kind = type(tower)
    is_stock = kind in (stock.VisionTransformer, stock.PixtralHFVisionModel)
    # Another subclass may compute something else.
    if not is_stock and kind.__name__ != "HPUVisionTransformer":
        raise UnsupportedError(
            f"vllm_toy cannot replace {kind.__name__}, a variant of Pixtral's tower"
        )
    geometry = geometry_of(tower)
    if geometry.head_size % 4:
        raise UnsupportedError(
            f"2D RoPE needs a head size divisible by 4, not {geometry.head_size}"
        )
    for stock_block in blocks_of(tower):
        block = recast(stock_block, PixtralBlock)
        attention = recast(block.attention, PixtralAttention)
        attention.attn = PackedAttention()
        attention.interleaved = geometry.interleaved
    is_mistral_format = isinstance(tower, stock.VisionTransformer)
    ours = recast(tower, MistralTower if is_mistral_format else HFTower)
    ours.geometry = geometry
    return ours
