"""vLLM's Pixtral towers, in the Mistral and the Hugging Face format, on every version."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.patching import require, wrap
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


@dataclass(frozen=True)
class Geometry:
    """What a tower's configuration says about its patches and its RoPE."""

    patch_size: int
    max_side: int  # In patches.
    head_size: int
    theta: float
    interleaved: bool

    def grids(self, images: Sequence[Tensor]) -> list[Grid]:
        """The rows and columns of patches in each image, which is `[C, height, width]`."""
        size = self.patch_size
        return [(image.shape[-2] // size, image.shape[-1] // size) for image in images]


def geometry_of(tower: Any) -> Geometry:
    is_mistral_format = hasattr(tower, "args")
    config = tower.args if is_mistral_format else tower.config
    rope = getattr(config, "rope_parameters", None) or {"rope_theta": config.rope_theta}
    return Geometry(
        patch_size=config.patch_size,
        max_side=config.image_size // config.patch_size,
        head_size=config.hidden_size // config.num_attention_heads,
        theta=float(rope["rope_theta"]),
        interleaved=is_mistral_format,
    )


def blocks_of(tower: Any) -> list[Any]:
    require(tower, "patch_conv", "ln_pre", "transformer")
    require(tower.transformer, "layers")
    blocks = unwrapped(tower.transformer.layers)
    for block in blocks:
        require(block, "attention", "attention_norm", "feed_forward", "ffn_norm")
        require(block.attention, "qkv_proj", "o_proj", "n_heads", "head_dim")
    return blocks


class PixtralTower(Tower):
    family = "Pixtral"

    @classmethod
    def is_in(cls, model_config: Any) -> bool:
        vision = getattr(model_config.hf_config, "vision_config", None)
        in_hf_format = getattr(vision, "model_type", None) == "pixtral"
        return in_hf_format or "PixtralForConditionalGeneration" in model_config.architectures

    @classmethod
    def fits(cls, module: nn.Module, config: Any) -> bool:
        # A model that holds a tower has imported its module. Others need not pay for the import.
        stock = sys.modules.get("vllm.model_executor.models.pixtral")
        if stock is None:
            return False
        require(stock, "VisionTransformer", "PixtralHFVisionModel")
        return isinstance(module, stock.VisionTransformer | stock.PixtralHFVisionModel)

    @functools.cached_property
    def _geometry(self) -> Geometry:
        return geometry_of(self.module)

    def layers(self) -> list[TowerLayer]:
        return [
            TowerLayer(
                name=f"{self.name}.transformer.layers.{index}.attention",
                attention=block.attention,
                num_heads=block.attention.n_heads,
                head_size=self._geometry.head_size,
                kernel=getattr(block.attention, "attn", None),
                projection=block.attention.o_proj,
            )
            for index, block in enumerate(blocks_of(self.module))
        ]

    def rope(self, grids: Sequence[Grid]) -> RopeSpec:
        geometry = self._geometry
        return RopeSpec(grids=tuple(grids), theta=geometry.theta, interleaved=geometry.interleaved)

    def follow_images(self, guard: Guard, on_calls: OnCalls) -> None:
        keyword = "images" if self._geometry.interleaved else "pixel_values"

        def announce(tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
            images = args[0] if args else kwargs[keyword]
            grids = self._geometry.grids(images)
            return on_calls(
                self._calls([ImageFrame(grid, item) for item, grid in enumerate(grids)])
            )

        self.module.register_forward_pre_hook(guard(announce), with_kwargs=True)

    def follow_layer(self, layer: TowerLayer, guard: Guard, listener: LayerListener) -> None:
        qkv = layer.attention.get_submodule("qkv_proj")
        self._follow_projections(qkv, layer, guard, listener)
        if layer.kernel is not None:
            return self._follow_kernel(layer.kernel, guard, listener)
        interleaved = self._geometry.interleaved

        @guard
        def after_rotation(rotated: Sequence[Tensor]) -> object:
            if not interleaved:  # The Hugging Face format rotates [1, H, N, D].
                rotated = [x.transpose(1, 2) for x in rotated]
            return listener.on_rotated(*rotated)

        @guard
        def await_rotation(*call: object) -> None:
            _awaiting_rotation[:] = [after_rotation]

        qkv.register_forward_hook(await_rotation)
        _follow_rotations(layer.attention, interleaved)


# In vLLM 0.26 a layer has no kernel child, so rotated Q and K show only in a function that all
# layers share. This holds the hook of the layer whose turn it is.
_awaiting_rotation: list[Callable[[Sequence[Tensor]], None]] = []


def _rotate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rotated = original(*args, **kwargs)
    if _awaiting_rotation:
        hook = _awaiting_rotation.pop()
        hook(rotated)
    return rotated


def _follow_rotations(attention: nn.Module, interleaved: bool) -> None:
    home = sys.modules[type(attention).__module__]
    names = ["apply_rotary_pos_emb"]
    if interleaved:
        names = ["apply_hpu_rotary_emb_vit", "apply_rotary_emb_vit"]
    for name in names:
        if hasattr(home, name):
            return wrap(home, name, _rotate)
    raise UnsupportedError(f"vllm_toy relies on {home.__name__}.{names[-1]}, which is not there")
