"""Finds a model's vision layers, and makes a tap for each that can be checked."""

import dataclasses
from dataclasses import dataclass, field

from torch import nn
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy.integration.arithmetic import BackendDesign, design_of_encoder
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.towers import TOWERS, Tower, find_towers
from vllm_toy.shadow.tap import output_projection, parent_of
from vllm_toy.shadow.vision.encoder import GenericEncoderTap
from vllm_toy.shadow.vision.tap import EncoderTap
from vllm_toy.shadow.vision.tower import TowerTap
from vllm_toy.trace.schema import Layer

_ENCODER = "image boundaries come from the kernel's arguments, and RoPE, if any, is not checked"


def _why_unchecked(kernel: nn.Module | None) -> str | None:
    return "it computes in float8" if getattr(kernel, "fp8_enabled", False) else None


@dataclass
class VisionSurvey:
    layers: list[Layer] = field(default_factory=list)
    taps: list[EncoderTap] = field(default_factory=list)

    def add_tower(self, tower: Tower) -> None:
        for parts in tower.layers():
            design = design_of_encoder(parts.kernel)
            layer = self._next_layer(parts.name, parts.attention, parts.num_heads, design)
            layer = dataclasses.replace(layer, unchecked=_why_unchecked(parts.kernel))
            self.layers.append(layer)
            if layer.unchecked is None:
                self.taps.append(TowerTap(layer, tower, parts, design.spec))

    def add_encoder(self, name: str, module: MMEncoderAttention, parent: nn.Module) -> None:
        design = design_of_encoder(module)
        unchecked = _why_unchecked(module)
        layer = self._next_layer(name, parent, module.num_heads, design)
        layer = dataclasses.replace(layer, unchecked=unchecked, notes=(_ENCODER,))
        self.layers.append(layer)
        if unchecked is None:
            self.taps.append(
                GenericEncoderTap(layer, module, design.spec, output_projection(parent))
            )

    def _next_layer(
        self, name: str, parent: nn.Module, num_heads: int, design: BackendDesign
    ) -> Layer:
        # A tower may be whole on every rank. Its linear layers know.
        shards = [
            (getattr(child, "tp_size", 1), getattr(child, "tp_rank", 0))
            for child in parent.children()
        ]
        num_ranks, rank = max(shards, default=(1, 0))
        return Layer(
            name=name,
            kind="vision",
            index=len(self.layers),
            num_heads=num_heads,
            first_head=rank * num_heads,
            total_heads=num_ranks * num_heads,
            design=design.description,
        )


def survey_vision(model: nn.Module, config: VllmConfig) -> VisionSurvey:
    survey = VisionSurvey()
    in_towers: set[nn.Module] = set()
    for tower in find_towers(model):
        in_towers.update(tower.module.modules())
        survey.add_tower(tower)
    for name, module in model.named_modules():
        if isinstance(module, MMEncoderAttention) and module not in in_towers:
            survey.add_encoder(name, module, parent_of(model, name))
    if not survey.layers and config.model_config.is_multimodal_model:
        known = ", ".join(kind.family for kind in TOWERS)
        reason = f"no loaded tower is of a known kind ({known}) or uses vLLM's encoder attention"
        survey.layers.append(Layer("(encoder)", "vision", 0, unchecked=reason))
    return survey
