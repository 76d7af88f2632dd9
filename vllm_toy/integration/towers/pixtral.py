"""What the rest of the package needs to know about vLLM's Pixtral towers, on every version."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.patching import require

Grid = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """What a tower's configuration says about its patches and its RoPE."""

    patch_size: int
    max_side: int  # In patches.
    head_size: int
    theta: float
    interleaved: bool

    def grids(self, images: Sequence[torch.Tensor]) -> list[Grid]:
        return [(x.shape[-2] // self.patch_size, x.shape[-1] // self.patch_size) for x in images]


def is_pixtral(model_config: Any) -> bool:
    vision = getattr(model_config.hf_config, "vision_config", None)
    in_hf_format = getattr(vision, "model_type", None) == "pixtral"
    return in_hf_format or "PixtralForConditionalGeneration" in model_config.architectures


def find_towers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    # A model that holds a tower has imported its module. Others need not pay for the import.
    if (stock := sys.modules.get("vllm.model_executor.models.pixtral")) is not None:
        require(stock, "VisionTransformer", "PixtralHFVisionModel")
        for name, module in model.named_modules():
            if isinstance(module, stock.VisionTransformer | stock.PixtralHFVisionModel):
                yield name, module


def geometry(tower: Any) -> Geometry:
    mistral_format = hasattr(tower, "args")
    config = tower.args if mistral_format else tower.config
    rope = getattr(config, "rope_parameters", None) or {"rope_theta": config.rope_theta}
    return Geometry(
        patch_size=config.patch_size,
        max_side=config.image_size // config.patch_size,
        head_size=config.hidden_size // config.num_attention_heads,
        theta=float(rope["rope_theta"]),
        interleaved=mistral_format,
    )


def blocks(tower: Any) -> list[Any]:
    """The tower's blocks, out of the `torch.compile` wrappers that vllm-gaudi puts them in."""
    require(tower, "patch_conv", "ln_pre", "transformer")
    require(tower.transformer, "layers")
    found = [getattr(block, "_orig_mod", block) for block in tower.transformer.layers]
    for block in found:
        require(block, "attention", "attention_norm", "feed_forward", "ffn_norm")
        require(block.attention, "qkv_proj", "o_proj", "n_heads", "head_dim")
    return found


def rotation_function(attention: nn.Module, interleaved: bool) -> tuple[ModuleType, str]:
    """Where a 0.26-style attention module, which has no kernel child, gets its rotated Q and K."""
    home = sys.modules[type(attention).__module__]
    names = (
        ("apply_hpu_rotary_emb_vit", "apply_rotary_emb_vit")
        if interleaved
        else ("apply_rotary_pos_emb",)
    )
    for name in names:
        if hasattr(home, name):
            return home, name
    raise UnsupportedError(f"vllm_toy relies on {home.__name__}.{names[-1]}, which is not there")
