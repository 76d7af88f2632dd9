"""Pairs the reference's modules with the engine's, by where they stand."""

from collections.abc import Iterable, Mapping

from torch import nn

from vllm_toy.oracle.modules.attribution import is_in_decoder
from vllm_toy.reference import layout
from vllm_toy.reference.layout import EngineModules, PartKind, last_name, parent_of
from vllm_toy.reference.model import ReferenceModel


def match_modules(reference: ReferenceModel, engine: EngineModules) -> dict[str, str]:
    """The engine's path for each of the reference's that has one."""
    towers = [path for path in reference.stacks if path != reference.decoder]
    engine_towers = [path for path in engine.stacks if path != engine.decoder]
    stacks = {reference.decoder: engine.decoder} | _pair(towers, engine_towers)
    if len(reference.decoders) > 1:
        stacks = _pair(reference.stacks, engine.stacks)
    decoders = [stacks[path] for path in reference.decoders if path in stacks]
    matches = _match_outside(reference, engine, layout.common_parent(decoders or [engine.decoder]))
    children: dict[str, list[str]] = {}
    for path in dict.fromkeys(engine.called):
        children.setdefault(parent_of(path), []).append(path)
    for stack, engine_stack in stacks.items():
        layers = layout.layers_of(reference.stacks[stack], stack)
        engine_layers = [path for path in children if parent_of(path) == engine_stack]
        if stack in reference.decoders and len(engine_layers) > len(layers):
            theirs = [path for layer in engine_layers for path in children[layer]]
            matches |= _match_across_layers(layers, theirs, engine)
            continue
        for path, layer in layers.items():
            matches[path] = f"{engine_stack}.{last_name(path)}"
            matches |= _match_parts(_kinds(layer, path), children.get(matches[path], []), engine)
    return matches


def _kinds(layer: nn.Module, path: str) -> dict[str, PartKind]:
    return {name: layout.kind_of(part) for name, part in layout.parts_of(layer, path).items()}


def _match_across_layers(
    layers: Mapping[str, nn.Module], theirs: list[str], engine: EngineModules
) -> dict[str, str]:
    """For an engine that gives attention and the MLP a layer each. Norms are left out."""
    kinds = {name: kind for path, x in layers.items() for name, kind in _kinds(x, path).items()}
    ours = [path for path, kind in kinds.items() if kind != PartKind.NORM]
    theirs = [path for path in theirs if path not in engine.norms]
    return dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}


def _pair(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """By name where that is unambiguous, and the rest in order if as many are left of each."""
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


def _match_parts(
    kinds: Mapping[str, PartKind], theirs: list[str], engine: EngineModules
) -> dict[str, str]:
    our_norms = [path for path, kind in kinds.items() if kind == PartKind.NORM]
    their_norms = [path for path in theirs if path in engine.norms]
    our_others = [path for path in kinds if path not in our_norms]
    their_others = [path for path in theirs if path not in their_norms]
    return _pair(our_norms, their_norms) | _pair(our_others, their_others)


def _match_outside(
    reference: ReferenceModel, engine: EngineModules, text_model: str
) -> dict[str, str]:
    prefixes = tuple(f"{stack}." for stack in engine.stacks)
    theirs = [path for path in dict.fromkeys(engine.called) if not path.startswith(prefixes)]
    their_decoder = [path for path in theirs if path.startswith(f"{text_model}.")]
    their_tower = [path for path in theirs if path not in their_decoder]
    our_decoder = [path for path in reference.outside if is_in_decoder(reference, path)]
    our_tower = [path for path in reference.outside if path not in our_decoder]
    our_norms = [path for path in our_decoder if layout.is_norm(reference.outside[path])]
    their_norms = [path for path in their_decoder if path in engine.norms]
    named = _by_name(our_decoder, their_decoder) | _by_name(our_tower, their_tower)
    return named | _pair(our_norms, their_norms)
