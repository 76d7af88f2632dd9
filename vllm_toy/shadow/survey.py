"""Finds a model's attention layers, and makes a tap for each that can be checked."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_toy.integration import attention, coverage
from vllm_toy.integration.arithmetic import Design, design_of_decoder, design_of_encoder
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.towers import pixtral
from vllm_toy.shadow.decoder.rotary import RotaryTap, rotary_beside
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context, output_projection
from vllm_toy.shadow.vision.tap import EncoderTap, PixtralTap, VisionTap
from vllm_toy.trace.schema import Layer

_IN_GRAPH = (
    "RoPE and projections run inside compiled graphs, out of reach; --enforce-eager exposes them"
)
_OTHER_ROPE = "RoPE, if any, is not checked: it is not vLLM's plain or Llama 3 rotary layer"
_OWN_HISTORY = (
    "this back end's cache layout is unknown: requests with a cached prefix are skipped and "
    "counted, and a cache fault shows as unexplained"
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


def _spec_of(design: Design | None) -> dict[str, Any]:
    return {} if design is None else design.spec


def _vision_layer(
    name: str, index: int, parent: nn.Module, num_heads: int, design: Design | None
) -> Layer:
    # A tower may be whole on every rank. Its linear layers know.
    ranks, rank = max(
        ((getattr(m, "tp_size", 1), getattr(m, "tp_rank", 0)) for m in parent.children()),
        default=(1, 0),
    )
    return Layer(
        name,
        "vision",
        index,
        num_heads,
        rank * num_heads,
        total_heads=ranks * num_heads,
        design=None if design is None else design.description,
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
    def of(cls, model: nn.Module, config: Any, runner: Runner | None) -> "Survey":
        survey = cls()
        survey._add_vision(model)
        if not survey.layers and config.model_config.is_multimodal_model:
            survey.layers.append(Layer("(encoder)", "vision", 0, unchecked=_NO_TOWER))
        survey._add_decoder(model, config, runner)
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
                name = f"{prefix}.transformer.layers.{index}.attention"
                found = block.attention
                design = design_of_encoder(getattr(found, "attn", None))
                layer = _vision_layer(name, len(self.layers), found, found.n_heads, design)
                self.layers.append(layer)
                self.vision.append(PixtralTap(layer, found, tower, _spec_of(design)))
        for name, module in model.named_modules():
            if isinstance(module, MMEncoderAttention) and module not in in_pixtral:
                self._add_encoder(name, module, _parent(model, name))

    def _add_encoder(self, name: str, module: Any, parent: nn.Module) -> None:
        design = design_of_encoder(module)
        layer = _vision_layer(name, len(self.layers), parent, module.num_heads, design)
        unchecked = "it computes in float8" if getattr(module, "fp8_enabled", False) else None
        layer = dataclasses.replace(layer, unchecked=unchecked, notes=(_ENCODER,))
        self.layers.append(layer)
        if unchecked is None:
            projection = output_projection(parent)
            self.vision.append(EncoderTap(layer, module, projection, _spec_of(design)))

    def _add_decoder(self, model: nn.Module, config: Any, runner: Runner | None) -> None:
        paths = {module: name for name, module in model.named_modules()}
        registered = config.compilation_config.static_forward_context.items()
        found = [
            (name, module) for name, module in registered if isinstance(module, AttentionLayerBase)
        ]
        for count, (name, module) in enumerate(found):
            name = paths.get(module, name)
            reason = attention.why_unchecked(module) or coverage.why_decoder_unchecked(config)
            if reason is not None or runner is None:
                reason = reason or "this model runner's metadata layout is unknown"
                self.layers.append(Layer(name, "decoder", _depth(name, count), unchecked=reason))
            else:
                parent = _parent(model, name) if module in paths else nn.Module()
                self._add_decoder_tap(module, name, _depth(name, count), parent, config, runner)
        if len(self.decoder) < len(found):
            # Rotations are matched to layers by their order, which an untapped layer would upset.
            for tap in self._rotaries:
                self.layers[self.layers.index(tap.layer)] = dataclasses.replace(
                    tap.layer, notes=(*tap.layer.notes, _MIXED)
                )
            self._rotaries.clear()

    def _add_decoder_tap(
        self, module: Any, name: str, index: int, parent: nn.Module, config: Any, runner: Runner
    ) -> None:
        eager = coverage.runs_eagerly(config.compilation_config)
        design = design_of_decoder(module, config.model_config.dtype)
        rotary = rotary_beside(parent, module.head_size) if eager else None
        notes = {
            _IN_GRAPH: not eager,
            _OTHER_ROPE: eager and rotary is None,
            _OWN_HISTORY: runner.cache_layout(module) is None,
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
            design=None if design is None else design.description,
        )
        # With fewer KV heads than ranks, neighbouring ranks hold the same one.
        copies = max(
            1,
            config.parallel_config.tensor_parallel_size
            // config.model_config.get_total_num_kv_heads(),
        )
        first_kv_head = rank // copies * module.num_kv_heads
        formula = attention.formula(module, config.model_config, _spec_of(design))
        tap = DecoderTap(module, layer, first_kv_head, runner, formula)
        self.layers.append(layer)
        self.decoder.append(tap)
        self._projections[tap] = output_projection(parent) if eager else None
        if rotary is not None:
            self._rotaries[tap] = rotary
