"""The map of a model: its layers and parts, what each is, and which of an engine's it matches.

Modules are found and paired by where they stand, so a new family needs no code here.
"""

import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn
from transformers import PreTrainedModel

from vllm_toy.reference import layout, routing
from vllm_toy.reference.layout import EngineModules, PartId, PartKind, last_name, parent_of
from vllm_toy.reference.source import NoReference


class Stream(enum.StrEnum):
    """What the rows of a module's tensors stand for."""

    TEXT = "text"  # Tokens.
    IMAGE = "image"  # Patches.
    AUDIO = "audio"  # Frames.
    OTHER = "other"


# In the order in which transformers gives them to a tower.
MODALITIES_OF = {Stream.IMAGE: ("image", "video"), Stream.AUDIO: ("audio",)}
_WORDS_IN_PATHS = {Stream.IMAGE: ("vision", "visual", "image"), Stream.AUDIO: ("audio", "speech")}
_WITH_STATE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LINEAR_ATTENTION)


@dataclass(frozen=True)
class MappedPart:
    id: PartId
    scale: float = 1.0  # By which transformers multiplies a table's rows inside the module.

    @property
    def has_state(self) -> bool:
        """Whether a row's result depends on earlier rows."""
        return self.id.kind in _WITH_STATE


@dataclass(frozen=True, eq=False)
class ModuleMap:
    """Every path is transformers', apart from the values of `engine_paths`."""

    stacks: Mapping[str, nn.Module]  # The lists of layers.
    decoders: Sequence[str]  # The stacks that tokens go through. A looped model may have two.
    layers: Mapping[str, nn.Module]  # In the order in which they first run.
    outside: Mapping[str, nn.Module]  # Parts in no layer, such as embeddings and projectors.
    parts: Mapping[str, MappedPart]  # Those outside, and those of each layer.
    embedding: PartId
    output: PartId  # All that follows the final norm.
    has_router: bool
    only_hears: bool = False  # Its one tower is for sound, whatever that is named.
    engine: EngineModules | None = None
    engine_paths: Mapping[str, str] = field(default_factory=dict)  # Of layers and parts.

    @classmethod
    def of(cls, model: PreTrainedModel, head: nn.Module | None, output: PartId) -> "ModuleMap":
        """Map transformers' model. `head` is the module that counts as the part `output`."""
        stacks = layout.stacks_of(model)
        decoder = _find_decoder(model, stacks)
        decoders = [x for x in layout.stacks_like(stacks, decoder) if x != decoder] + [decoder]
        layers: dict[str, nn.Module] = {}
        for path in sorted(stacks, key=lambda path: path in decoders):
            layers |= layout.layers_of(stacks[path], path)
        outside = layout.outside_stacks(model)
        parts = {}
        for path, module in outside.items():
            part = output if module is head else PartId(path, layout.kind_of(module))
            parts[path] = MappedPart(part, layout.scale_inside(module))
        for layer, module in layers.items():
            for path, inner in layout.parts_of(module, layer).items():
                parts[path] = MappedPart(PartId(path, layout.kind_of(inner), layer))
        table = model.get_input_embeddings()
        table_path = next(path for path, module in model.named_modules() if module is table)
        embedding = PartId(table_path, PartKind.EMBEDDING)
        has_router = routing.has_router(model)
        config = model.config
        only_hears = hasattr(config, "audio_token_id") and not hasattr(config, "vision_config")
        return cls(
            stacks, decoders, layers, outside, parts, embedding, output, has_router, only_hears
        )

    @property
    def decoder(self) -> str:
        """The last stack that tokens go through."""
        return self.decoders[-1]

    @functools.cached_property
    def _text_model(self) -> str:
        return layout.common_parent(self.decoders)

    def stream_of(self, path: str) -> Stream:
        part = self.parts.get(path)
        is_output = path == self.output.name or (part is not None and part.id == self.output)
        if is_output or path.startswith(f"{self._text_model}."):
            return Stream.TEXT
        if self.only_hears:
            return Stream.AUDIO
        # A projector's path may name no stream. It then serves the model's only tower.
        named = _streams_named_in([path]) or _streams_named_in(self.stacks)
        return named.pop() if len(named) == 1 else Stream.OTHER

    def has_tokens(self, path: str) -> bool:
        return self.stream_of(path) == Stream.TEXT

    def layer_of(self, path: str) -> str | None:
        """The layer that is this module, or holds it."""
        return next((x for x in (path, parent_of(path)) if x in self.layers), None)

    def parts_in(self, layer: str | None) -> list[PartId]:
        return [part.id for part in self.parts.values() if part.id.layer == layer]

    def layers_besides(self, wanted: Iterable[str]) -> frozenset[str]:
        return frozenset(self.layers) - set(wanted)

    def paired_with(self, engine: EngineModules) -> "ModuleMap":
        """Return the map with the engine's path for each layer and part that has one."""
        return replace(self, engine=engine, engine_paths=_match(self, engine))

    @functools.cached_property
    def has_same_layers(self) -> bool:
        """Whether the engine numbers its layers as transformers does."""
        layers = (self.layer_of(path) for path in self.engine_paths)
        return all(layer in self.engine_paths for layer in layers if layer is not None)

    @functools.cached_property
    def with_fused_norms(self) -> set[str | None]:
        """The layers in which the engine fuses a norm into another op, so that no tap sees it."""
        norms = (part.id for part in self.parts.values() if part.id.kind == PartKind.NORM)
        return {norm.layer for norm in norms if norm.name not in self.engine_paths}


def _find_decoder(model: PreTrainedModel, stacks: Mapping[str, nn.Module]) -> str:
    inside = set(model.get_decoder().modules())
    candidates = [path for path, stack in stacks.items() if stack in inside]
    if not candidates or model.config.is_encoder_decoder:
        raise NoReference("it is not a stack of causal decoder layers")
    return candidates[-1]


def _streams_named_in(paths: Iterable[str]) -> set[Stream]:
    text = " ".join(paths)
    return {stream for stream, words in _WORDS_IN_PATHS.items() if any(x in text for x in words)}


def _match(ours: ModuleMap, engine: EngineModules) -> dict[str, str]:
    towers = [path for path in ours.stacks if path != ours.decoder]
    engine_towers = [path for path in engine.stacks if path != engine.decoder]
    stacks = {ours.decoder: engine.decoder} | _pair(towers, engine_towers)
    if len(ours.decoders) > 1:
        stacks = _pair(ours.stacks, engine.stacks)
    decoders = [stacks[path] for path in ours.decoders if path in stacks]
    matches = _match_outside(ours, engine, layout.common_parent(decoders or [engine.decoder]))
    children: dict[str, list[str]] = {}
    for path in dict.fromkeys(engine.called):
        children.setdefault(parent_of(path), []).append(path)
    for stack, engine_stack in stacks.items():
        layers = [path for path in ours.layers if parent_of(path) == stack]
        engine_layers = [path for path in children if parent_of(path) == engine_stack]
        if stack in ours.decoders and len(engine_layers) > len(layers):
            parts = [part for layer in layers for part in ours.parts_in(layer)]
            theirs = [path for layer in engine_layers for path in children[layer]]
            matches |= _match_across_layers(parts, theirs, engine)
            continue
        for layer in layers:
            matches[layer] = f"{engine_stack}.{last_name(layer)}"
            matches |= _match_parts(ours.parts_in(layer), children.get(matches[layer], []), engine)
    return matches


def _match_outside(ours: ModuleMap, engine: EngineModules, text_model: str) -> dict[str, str]:
    prefixes = tuple(f"{stack}." for stack in engine.stacks)
    theirs = [path for path in dict.fromkeys(engine.called) if not path.startswith(prefixes)]
    their_text = [path for path in theirs if path.startswith(f"{text_model}.")]
    their_rest = [path for path in theirs if path not in their_text]
    our_text = [path for path in ours.outside if ours.has_tokens(path)]
    our_rest = [path for path in ours.outside if path not in our_text]
    our_norms = [path for path in our_text if ours.parts[path].id.kind == PartKind.NORM]
    their_norms = [path for path in their_text if path in engine.norms]
    named = _by_name(our_text, their_text) | _by_name(our_rest, their_rest)
    return named | _pair(our_norms, their_norms)


def _match_parts(parts: list[PartId], theirs: list[str], engine: EngineModules) -> dict[str, str]:
    our_norms = [part.name for part in parts if part.kind == PartKind.NORM]
    their_norms = [path for path in theirs if path in engine.norms]
    our_others = [part.name for part in parts if part.kind != PartKind.NORM]
    their_others = [path for path in theirs if path not in their_norms]
    return _pair(our_norms, their_norms) | _pair(our_others, their_others)


def _match_across_layers(
    parts: list[PartId], theirs: list[str], engine: EngineModules
) -> dict[str, str]:
    """Pair the parts of an engine that gives attention and the MLP a layer each, without norms."""
    ours = [part.name for part in parts if part.kind != PartKind.NORM]
    theirs = [path for path in theirs if path not in engine.norms]
    return dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}


def _pair(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Pair by name where that is unambiguous, and the rest in order if as many are left of each."""
    ours = list(ours)
    theirs = list(theirs)
    pairs = _by_name(ours, theirs)
    our_rest = [path for path in ours if path not in pairs]
    their_rest = [path for path in theirs if path not in pairs.values()]
    if len(our_rest) == len(their_rest):
        pairs.update(zip(our_rest, their_rest, strict=True))
    return pairs


def _by_name(ours: list[str], theirs: list[str]) -> dict[str, str]:
    pairs = {}
    for path in ours:
        rivals = [other for other in ours if last_name(other) == last_name(path)]
        namesakes = [other for other in theirs if last_name(other) == last_name(path)]
        if path in namesakes:
            pairs[path] = path
        elif len(rivals) == len(namesakes) == 1:
            pairs[path] = namesakes[0]
    return pairs
