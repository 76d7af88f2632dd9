"""SigLIP's tower, as in Gemma 3, and its copy in Idefics 3 and SmolVLM. It has no RoPE."""

from collections.abc import Sequence
from typing import Any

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
    is_plain,
    unwrapped,
    vision_config_in,
)

_MODEL_TYPES = ("siglip_vision_model", "idefics3", "idefics3_vision", "smolvlm_vision")


def _describes_it(config: Any) -> bool:
    return getattr(config, "model_type", None) in _MODEL_TYPES


def grids_of(pixel_values: Tensor, patch_size: int) -> list[Grid]:
    """Each tile's rows and columns of patches. `pixel_values` is `[tiles, C, height, width]`."""
    tiles, _, height, width = pixel_values.shape
    return [(height // patch_size, width // patch_size)] * tiles


def blocks_of(tower: Any) -> list[Any]:
    require(tower, "embeddings", "encoder")
    require(tower.encoder, "layers")
    blocks = unwrapped(tower.encoder.layers)
    for block in blocks:
        require(block, "self_attn", "mlp")
        require(block.mlp, "fc1", "activation_fn", "fc2")
        require(block.self_attn, "qkv_proj", "attn", "out_proj")
        require(block.self_attn, "num_heads_per_partition", "head_dim")
    return blocks


class SiglipTower(Tower):
    family = "SigLIP"

    @classmethod
    def is_in(cls, model_config: Any) -> bool:
        return _describes_it(vision_config_in(model_config.hf_config))

    @classmethod
    def fits(cls, module: nn.Module, config: Any) -> bool:
        if not _describes_it(config):
            return False
        if is_plain(module, "siglip", "SiglipVisionTransformer"):
            return True
        # With these, the tower hides patches from each other, or deals its tiles out to the ranks.
        others = ("apply_encoder_attention_mask", "use_data_parallel")
        is_other = any(getattr(module, name, False) for name in others)
        is_idefics = is_plain(module, "idefics2_vision_model", "Idefics2VisionTransformer")
        return is_idefics and not is_other

    def layers(self) -> list[TowerLayer]:
        return [
            TowerLayer(
                name=f"{self.name}.encoder.layers.{index}.self_attn.attn",
                attention=block.self_attn,
                num_heads=block.self_attn.num_heads_per_partition,
                head_size=self.config.hidden_size // self.config.num_attention_heads,
                kernel=block.self_attn.attn,
                projection=block.self_attn.out_proj,
            )
            for index, block in enumerate(blocks_of(self.module))
        ]

    def rope(self, grids: Sequence[Grid]) -> None:
        return None

    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        def announce(tower: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
            grids = grids_of(args[0] if args else kwargs["pixel_values"], self.config.patch_size)
            return on_calls(
                self._calls([ImageFrame(grid, item) for item, grid in enumerate(grids)])
            )

        self.module.register_forward_pre_hook(guard(announce), with_kwargs=True)

    def follow_layer(self, layer: TowerLayer, guard: Guard, listener: LayerListener) -> None:
        self._follow_projections(layer.attention.get_submodule("qkv_proj"), layer, guard, listener)
