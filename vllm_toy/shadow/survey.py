"""Finds a model's attention layers, and makes a tap for each that can be checked."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from vllm.config import CompilationMode
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_toy.compat import attention, pixtral
from vllm_toy.shadow.decoder import DecoderTap
from vllm_toy.shadow.layouts import Layout
from vllm_toy.shadow.rotary import RotaryTap, rotary_beside
from vllm_toy.shadow.tap import Context, output_projection
from vllm_toy.shadow.vision import EncoderTap, PixtralTap, VisionTap
from vllm_toy.trace.schema import Layer

_IN_GRAPH = (
    "RoPE and projections run inside compiled graphs, out of reach; --enforce-eager exposes them"
)
_OTHER_ROPE = "RoPE, if any, is not checked: it is not vLLM's plain or Llama 3 rotary layer"
_OWN_HISTORY = (
    "this back end's cache layout is unknown: requests with a cached prefix are skipped, "
    "and a cache fault shows as unexplained"
)
_NO_TOWER = "no loaded tower uses Pixtral's attention or vLLM's encoder attention"
_MIXED = "RoPE is not checked in a model with unchecked layers"
_ENCODER = "image boundaries come from the kernel's arguments, and RoPE, if any, is not checked"


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _depth(name: str, otherwise: int) -> int:
    """The number in a module's path, which stays the same when a pipeline splits the layers."""
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    return numbers[0] if len(numbers) == 1 else otherwise


def _vision_layer(name: str, index: int, parent: nn.Module, num_heads: int, **more: Any) -> Layer:
    # A tower may be whole on every rank. Its linear layers know.
    ranks, rank = max(
        ((getattr(m, "tp_size", 1), getattr(m, "tp_rank", 0)) for m in parent.children()),
        default=(1, 0),
    )
    return Layer(
        name, "vision", index, num_heads, rank * num_heads, total_heads=ranks * num_heads, **more
    )


@dataclass
class Survey:
    layers: list[Layer] = field(default_factory=list)
    vision: list[VisionTap] = field(default_factory=list)
    decoder: list[DecoderTap] = field(default_factory=list)
    rotary: RotaryTap | None = None
    _projections: dict[DecoderTap, Any] = field(default_factory=dict)
    _rotaries: dict[DecoderTap, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, config: Any, layout: Layout | None) -> "Survey":
        survey = cls()
        survey._add_vision(model)
        if not survey.layers and config.model_config.is_multimodal_model:
            survey.layers.append(Layer("(encoder)", "vision", 0, unchecked=_NO_TOWER))
        survey._add_decoder(model, config, layout)
        return survey

    def install(self, context: Context) -> None:
        for vision_tap in self.vision:
            vision_tap.install(context)
        for tap in self.decoder:
            tap.install(context, self._projections.get(tap))
        if self._rotaries:
            self.rotary = RotaryTap(self.decoder, self._rotaries, context)

    def _add_vision(self, model: nn.Module) -> None:
        in_pixtral: set[nn.Module] = set()
        for prefix, tower in pixtral.find_towers(model):
            in_pixtral.update(tower.modules())
            for index, block in enumerate(pixtral.blocks(tower)):
                name, found = f"{prefix}.transformer.layers.{index}.attention", block.attention
                self.layers.append(_vision_layer(name, len(self.layers), found, found.n_heads))
                self.vision.append(PixtralTap(self.layers[-1], block.attention, tower))
        for name, module in model.named_modules():
            if isinstance(module, MMEncoderAttention) and module not in in_pixtral:
                parent, heads = _parent(model, name), module.num_heads
                unchecked = (
                    "it computes in float8" if getattr(module, "fp8_enabled", False) else None
                )
                self.layers.append(
                    _vision_layer(
                        name,
                        len(self.layers),
                        parent,
                        heads,
                        unchecked=unchecked,
                        notes=(_ENCODER,),
                    )
                )
                if unchecked is None:
                    self.vision.append(
                        EncoderTap(self.layers[-1], module, output_projection(parent))
                    )

    def _add_decoder(self, model: nn.Module, config: Any, layout: Layout | None) -> None:
        paths = {module: name for name, module in model.named_modules()}
        registered = config.compilation_config.static_forward_context.items()
        found = [
            (name, module) for name, module in registered if isinstance(module, AttentionLayerBase)
        ]
        for count, (name, module) in enumerate(found):
            name = paths.get(module, name)
            reason = attention.why_all_unchecked(config) or attention.why_unchecked(module)
            if reason is not None or layout is None:
                reason = reason or "this model runner's metadata layout is unknown"
                self.layers.append(Layer(name, "decoder", _depth(name, count), unchecked=reason))
            else:
                parent = _parent(model, name) if module in paths else nn.Module()
                self._add_decoder_tap(module, name, _depth(name, count), parent, config, layout)
        if len(self.decoder) < len(found):
            # Rotations are matched to layers by their order, which an untapped layer would upset.
            for tap in self._rotaries:
                self.layers[self.layers.index(tap.layer)] = dataclasses.replace(
                    tap.layer, notes=(*tap.layer.notes, _MIXED)
                )
            self._rotaries.clear()

    def _add_decoder_tap(
        self, module: Any, name: str, index: int, parent: nn.Module, config: Any, layout: Layout
    ) -> None:
        eager = config.compilation_config.mode == CompilationMode.NONE
        rotary = rotary_beside(parent, module.head_size) if eager else None
        notes = {
            _IN_GRAPH: not eager,
            _OTHER_ROPE: eager and rotary is None,
            _OWN_HISTORY: not layout.can_read(module),
        }
        rank = get_tensor_model_parallel_rank()
        layer = Layer(
            name,
            "decoder",
            index,
            module.num_heads,
            rank * module.num_heads,
            total_heads=config.parallel_config.tensor_parallel_size * module.num_heads,
            notes=tuple(note for note, applies in notes.items() if applies),
        )
        # With fewer KV heads than ranks, neighbouring ranks hold the same one.
        copies = max(
            1,
            config.parallel_config.tensor_parallel_size
            // config.model_config.get_total_num_kv_heads(),
        )
        tap = DecoderTap(
            module, layer, rank // copies * module.num_kv_heads, layout, config.model_config
        )
        self.layers.append(layer)
        self.decoder.append(tap)
        self._projections[tap] = output_projection(parent) if eager else None
        if rotary is not None:
            self._rotaries[tap] = rotary
