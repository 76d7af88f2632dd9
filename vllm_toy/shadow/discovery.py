"""Finds a loaded model's attention layers, and makes a tap for each that can be checked."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy.errors import InputError
from vllm_toy.integration import attention, coverage
from vllm_toy.integration.attention import (
    LatentView,
    design_of_decoder,
    design_of_encoder,
)
from vllm_toy.integration.caches import has_known_quantisation
from vllm_toy.integration.capture import capture_for
from vllm_toy.integration.capture.in_python import LatentCapture
from vllm_toy.integration.decoder_layers import FoundLayer, find_decoder_layers
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.rotary import RotarySite, SharedKeySite, rotary_site
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.towers import TOWERS, find_towers, vision_config_in
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.rope.config import states_rope, text_fields
from vllm_toy.reference.layout import parent_of
from vllm_toy.reference.source import OwnError
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder.expected import ExpectedOptions, OptionsReader, RopeReference
from vllm_toy.shadow.decoder.latent import LatentTap
from vllm_toy.shadow.decoder.tap import DecoderTap, RotaryTap
from vllm_toy.shadow.encoder import EncoderTap, GenericEncoderTap, TowerTap
from vllm_toy.trace.schema import Layer

_OF_AUDIO = ("audio_config", "audio_token_index", "num_mel_bins")
_ENCODER = "boundaries come from the kernel's arguments, and RoPE, if any, is not checked"
_IN_GRAPH = (
    "RoPE and projections run inside compiled graphs, out of reach; --enforce-eager exposes them"
)
_NO_SITE = "RoPE, if any, is not checked: no rotary layer or function was found beside attention"
_EITHER_PAIRING = "RoPE passes with either pairing of channels: this family's is not known"
_WIDE_BUDGET = (
    "how this back end quantises is unknown, so its float8 cache gets that format's wide budget"
)
_OWN_HISTORY = (
    "this back end's cache layout is unknown: requests with a cached prefix are skipped and "
    "counted, and a cache fault shows as unexplained"
)
_UNKNOWN_RUNNER = "this model runner's metadata layout is unknown"
_OWN_IMAGE_ONLY = (
    "an image's tokens are expected to see each other: whether this family lets others look "
    "ahead too is not known"
)
_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "proj", "dense", "wo")


@dataclass
class Discovery:
    """A model's attention layers, with a tap for each that can be checked."""

    layers: list[Layer] = field(default_factory=list)
    encoders: list[EncoderTap] = field(default_factory=list)
    decoder: list[DecoderTap] = field(default_factory=list)
    rotaries: list[RotaryTap] = field(default_factory=list)
    errors: list[OwnError] = field(default_factory=list)  # Those that discovery went on after.

    @classmethod
    def of(
        cls, model: nn.Module, config: VllmConfig, runner: Runner | None, text_config: object
    ) -> "Discovery":
        """Look at a loaded model. `text_config` is from before the model could change it."""
        discovery = cls()
        discovery.add_encoders(model, config)
        discovery.add_decoder(model, config, runner, text_config)
        return discovery

    def install(self, context: Context) -> None:
        for encoder_tap in self.encoders:
            encoder_tap.install(context)
        for decoder_tap in self.decoder:
            decoder_tap.install(context)
        for rotary_tap in self.rotaries:
            rotary_tap.install(context)

    def add_encoders(self, model: nn.Module, config: VllmConfig) -> None:
        """Add the known vision towers' layers, and then any other encoder attention of vLLM's."""
        in_towers: set[nn.Module] = set()
        for tower in find_towers(model):
            in_towers.update(tower.module.modules())
            for parts in tower.layers():
                layer, spec = self._add_encoder_layer(
                    parts.name, parts.attention, parts.kernel, parts.num_heads
                )
                if layer.unchecked is None:
                    self.encoders.append(TowerTap(layer, tower, parts, spec))
        for name, module in model.named_modules():
            if isinstance(module, MMEncoderAttention) and module not in in_towers:
                parent = model.get_submodule(parent_of(name))
                layer, spec = self._add_encoder_layer(
                    name, parent, module, module.num_heads, (_ENCODER,), _kind_of(name, config)
                )
                if layer.unchecked is None:
                    projection = _output_projection(parent)
                    self.encoders.append(GenericEncoderTap(layer, module, spec, projection))
        if not self.layers and config.model_config.is_multimodal_model:
            known = ", ".join(kind.family for kind in TOWERS)
            why = f"no loaded tower is of a known kind ({known}) or uses vLLM's encoder attention"
            self.layers.append(Layer("(encoder)", _kind_of("", config), 0, unchecked=why))

    def _add_encoder_layer(
        self,
        name: str,
        parent: nn.Module,
        kernel: nn.Module | None,
        num_heads: int,
        notes: tuple[str, ...] = (),
        kind: str = "vision",
    ) -> tuple[Layer, AttentionSpec]:
        """List the layer. Return it, and the spec that its checks start from."""
        design = design_of_encoder(kernel)
        # An encoder may be whole on every rank. Its linear layers know.
        shards = [
            (getattr(child, "tp_size", 1), getattr(child, "tp_rank", 0))
            for child in parent.children()
        ]
        num_ranks, rank = max(shards, default=(1, 0))
        layer = Layer(
            name=name,
            kind=kind,
            index=sum(x.kind == kind for x in self.layers),
            num_heads=num_heads,
            first_head=rank * num_heads,
            total_heads=num_ranks * num_heads,
            unchecked="it computes in float8" if getattr(kernel, "fp8_enabled", False) else None,
            notes=notes,
            design=design.description,
        )
        self.layers.append(layer)
        return layer, design.spec

    def add_decoder(
        self, model: nn.Module, config: VllmConfig, runner: Runner | None, text_config: object
    ) -> None:
        """Add the decoder's layers, each with notes on what its checks leave open."""
        is_eager = calls_every_module(config)
        options = OptionsReader(config)
        for found in find_decoder_layers(model, config):
            if found.unchecked is not None or runner is None:
                reason = found.unchecked or _UNKNOWN_RUNNER
                self.layers.append(Layer(found.name, "decoder", found.depth, unchecked=reason))
                continue
            rope = _rope(found, config, text_config) if is_eager else _Rope(_IN_GRAPH)
            built = attention.built_options(_engines_layer(found.module), config.model_config)
            expected = options.of(found.name, built)
            all_notes = [rope.note, _image_note(config), *_cache_notes(found.module, runner)]
            notes = tuple(filter(None, [*all_notes, *expected.notes]))
            projection = _output_projection(found.parent) if is_eager else None
            tap = _decoder_tap(found, notes, expected, projection, config, runner)
            self.layers.append(tap.layer)
            self.decoder.append(tap)
            if rope.site is not None and rope.reference is not None:
                self.rotaries.append(RotaryTap(tap, found.parent, rope.site, rope.reference))
        self.errors += options.errors


class _Rope(NamedTuple):
    note: str | None
    site: RotarySite | None = None
    reference: RopeReference | None = None


def _engines_layer(module: DecoderAttention) -> object:
    return module.module if isinstance(module, LatentView) else module


def _rope(found: FoundLayer, config: VllmConfig, text_config: object) -> _Rope:
    """Where the layer rotates and what it should compute, or a note on why that is not checked."""
    module = found.module
    head_size = module.rotary_size if isinstance(module, LatentView) else module.head_size
    site = rotary_site(found.parent, head_size)
    if site is None:
        return _Rope(_NO_SITE if states_rope(text_fields(text_config)) else None)
    if isinstance(module, LatentView):
        site = SharedKeySite(site)
    max_model_len = config.model_config.max_model_len
    try:
        reference = RopeReference(text_config, found.depth, head_size, max_model_len)
    except InputError as error:
        return _Rope(f"RoPE is not checked: {error}")
    return _Rope(None if reference.knows_pairing else _EITHER_PAIRING, site, reference)


def _kind_of(name: str, config: VllmConfig) -> str:
    """Whether the encoder layer of this name is a "vision" or an "audio" tower's."""
    stated = getattr(config.model_config, "hf_config", None)
    only_hears = vision_config_in(stated) is None and any(hasattr(stated, x) for x in _OF_AUDIO)
    return "audio" if only_hears or "audio" in name or "speech" in name else "vision"


def _image_note(config: VllmConfig) -> str | None:
    model = config.model_config
    is_assumed = model.is_mm_prefix_lm and not attention.knows_image_mask(model)
    return _OWN_IMAGE_ONLY if is_assumed else None


def _cache_notes(module: DecoderAttention, runner: Runner) -> list[str]:
    is_readable = runner.cache_layout(module) is not None
    notes = [] if is_readable else [_OWN_HISTORY]
    is_float8 = module.kv_cache_dtype in coverage.FLOAT8_CACHES
    if is_float8 and not (is_readable and has_known_quantisation(module)):
        notes.append(_WIDE_BUDGET)
    return notes


def _decoder_tap(
    found: FoundLayer,
    notes: tuple[str, ...],
    expected: ExpectedOptions,
    projection: nn.Module | None,
    config: VllmConfig,
    runner: Runner,
) -> DecoderTap:
    module = found.module
    dtype = config.model_config.dtype
    design = design_of_decoder(module, dtype)
    rank = get_tensor_model_parallel_rank()
    num_ranks = config.parallel_config.tensor_parallel_size
    layer = Layer(
        name=found.name,
        kind="decoder",
        index=found.depth,
        num_heads=module.num_heads,
        first_head=rank * module.num_heads,
        total_heads=num_ranks * module.num_heads,
        notes=notes,
        design=design.description,
    )
    formula = attention.formula(_engines_layer(module), config.model_config, design, expected.right)
    if isinstance(module, LatentView):
        latent_capture = LatentCapture(module, dtype)
        tap = LatentTap(
            module, layer, layer.first_head, formula, runner, latent_capture, projection
        )
        # Its heads share one history.
        tap.bytes_per_kv_head = math.ceil(module.head_size * dtype.itemsize / module.num_heads)
        return tap
    first_kv_head = rank // attention.kv_head_copies(config) * module.num_kv_heads
    capture = capture_for(config)(module, dtype)
    return DecoderTap(module, layer, first_kv_head, formula, runner, capture, projection)


def _output_projection(parent: nn.Module) -> nn.Module | None:
    found = (getattr(parent, name, None) for name in _PROJECTIONS)
    return next((module for module in found if isinstance(module, nn.Module)), None)
