"""Finds a model's vision layers, and makes a tap for each that can be checked."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_toy.errors import InputError
from vllm_toy.integration import attention, coverage
from vllm_toy.integration.attention import (
    BackendDesign,
    LatentView,
    design_of_decoder,
    design_of_encoder,
)
from vllm_toy.integration.caches import has_known_quantisation
from vllm_toy.integration.capture import capture_for
from vllm_toy.integration.capture.in_python import LatentCapture
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.rotary import RotarySite, SharedKeySite, rotary_site
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.towers import TOWERS, Tower, find_towers
from vllm_toy.oracle.rope.config import states_rope, text_fields
from vllm_toy.reference.source import OwnError
from vllm_toy.shadow.context import Context, output_projection, parent_of
from vllm_toy.shadow.decoder.expected import ExpectedOptions, OptionsReader, RopeReference
from vllm_toy.shadow.decoder.latent import LatentTap
from vllm_toy.shadow.decoder.tap import DecoderTap, RotaryTap
from vllm_toy.shadow.encoder import EncoderTap, GenericEncoderTap, TowerTap
from vllm_toy.trace.schema import Layer

_ENCODER = "image boundaries come from the kernel's arguments, and RoPE, if any, is not checked"


def _why_encoder_unchecked(kernel: nn.Module | None) -> str | None:
    return "it computes in float8" if getattr(kernel, "fp8_enabled", False) else None


@dataclass
class VisionSurvey:
    layers: list[Layer] = field(default_factory=list)
    taps: list[EncoderTap] = field(default_factory=list)

    def add_tower(self, tower: Tower) -> None:
        for parts in tower.layers():
            design = design_of_encoder(parts.kernel)
            layer = self._next_layer(parts.name, parts.attention, parts.num_heads, design)
            layer = dataclasses.replace(layer, unchecked=_why_encoder_unchecked(parts.kernel))
            self.layers.append(layer)
            if layer.unchecked is None:
                self.taps.append(TowerTap(layer, tower, parts, design.spec))

    def add_encoder(self, name: str, module: MMEncoderAttention, parent: nn.Module) -> None:
        design = design_of_encoder(module)
        unchecked = _why_encoder_unchecked(module)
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
_DRAFT_MODEL = "it belongs to the draft model, whose tokens the scheduler does not list"
_OWN_IMAGE_ONLY = (
    "an image's tokens are expected to see each other: whether this family lets others look "
    "ahead too is not known"
)


class DecoderSurvey(NamedTuple):
    layers: list[Layer]
    taps: list[DecoderTap]
    rotaries: list[RotaryTap]
    errors: list[OwnError]


class _Found(NamedTuple):
    name: str
    depth: int
    module: DecoderAttention  # Unless it is unchecked.
    parent: nn.Module
    unchecked: str | None


class _Rope(NamedTuple):
    note: str | None
    site: RotarySite | None = None
    reference: RopeReference | None = None


def survey_decoder(
    model: nn.Module, config: VllmConfig, runner: Runner | None, text_config: object
) -> DecoderSurvey:
    is_eager = calls_every_module(config)
    expectations = OptionsReader(config)
    survey = DecoderSurvey([], [], [], expectations.errors)
    for found in _find(model, config):
        if found.unchecked is not None or runner is None:
            reason = found.unchecked or _UNKNOWN_RUNNER
            survey.layers.append(Layer(found.name, "decoder", found.depth, unchecked=reason))
            continue
        rope = _rope(found, config, text_config) if is_eager else _Rope(_IN_GRAPH)
        built = attention.built_options(_engines_layer(found.module), config.model_config)
        expected = expectations.of(found.name, built)
        all_notes = [rope.note, _image_note(config), *_cache_notes(found.module, runner)]
        notes = tuple(filter(None, [*all_notes, *expected.notes]))
        projection = output_projection(found.parent) if is_eager else None
        tap = _tap(found, notes, expected, projection, config, runner)
        survey.layers.append(tap.layer)
        survey.taps.append(tap)
        if rope.site is not None and rope.reference is not None:
            survey.rotaries.append(RotaryTap(tap, found.parent, rope.site, rope.reference))
    return survey


def _engines_layer(module: DecoderAttention) -> object:
    return module.module if isinstance(module, LatentView) else module


def _rope(found: _Found, config: VllmConfig, text_config: object) -> _Rope:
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


def _find(model: nn.Module, config: VllmConfig) -> list[_Found]:
    # A compiled region puts a level of its own into the path.
    paths = {module: name.replace("._orig_mod", "") for name, module in model.named_modules()}
    found = []
    for count, (registered_name, module) in enumerate(attention.decoder_layers(config).items()):
        name = paths.get(module, registered_name)
        parent = parent_of(model, name) if module in paths else nn.Module()
        is_draft = config.speculative_config and module not in paths and not _is_detached(name)
        unchecked = _DRAFT_MODEL if is_draft else _why_unchecked(module, config)
        if unchecked is None and attention.is_latent(module):
            module = LatentView(module)
        found.append(_Found(name, _depth(name, count), module, parent, unchecked))
    return found


def _why_unchecked(module: nn.Module, config: VllmConfig) -> str | None:
    if attention.is_latent(module):
        reason = attention.why_latent_unchecked(module, config)
    else:
        reason = attention.why_unchecked(module)
    return reason or coverage.why_decoder_unchecked(config)


def _is_detached(name: str) -> bool:
    """The Transformers back end may keep its attention layers outside the model's modules."""
    return re.fullmatch(r"\d+\.attn", name) is not None


def _depth(name: str, otherwise: int) -> int:
    """The number in a module's path, which stays the same when a pipeline splits the layers."""
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    return numbers[0] if len(numbers) == 1 else otherwise


def _tap(
    found: _Found,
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
    # With fewer KV heads than ranks, neighbouring ranks hold the same one.
    copies = max(1, num_ranks // config.model_config.get_total_num_kv_heads())
    first_kv_head = rank // copies * module.num_kv_heads
    capture = capture_for(config)(module, dtype)
    return DecoderTap(module, layer, first_kv_head, formula, runner, capture, projection)


@dataclass
class Discovery:
    layers: list[Layer]
    vision: list[EncoderTap]
    decoder: list[DecoderTap]
    rotaries: list[RotaryTap]
    errors: list[OwnError]  # Those that the survey went on after.

    @classmethod
    def of(
        cls, model: nn.Module, config: VllmConfig, runner: Runner | None, text_config: object
    ) -> "Discovery":
        """`text_config` is the text model's configuration before the model could change it."""
        vision = survey_vision(model, config)
        decoder = survey_decoder(model, config, runner, text_config)
        layers = vision.layers + decoder.layers
        return cls(layers, vision.taps, decoder.taps, decoder.rotaries, decoder.errors)

    def install(self, context: Context) -> None:
        for vision_tap in self.vision:
            vision_tap.install(context)
        for decoder_tap in self.decoder:
            decoder_tap.install(context)
        for rotary_tap in self.rotaries:
            rotary_tap.install(context)
