"""Pairs the reference's modules with the engine's, by where they stand."""

from collections.abc import Iterable, Mapping

from vllm_toy.oracle.parts import layout
from vllm_toy.oracle.parts.layout import Kind, last_name, parent_of
from vllm_toy.oracle.parts.naming import is_in_decoder
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.trace.tape import Index


def match_modules(reference: Reference, index: Index) -> dict[str, str]:
    """The engine's path for each of the reference's that has one."""
    matches = _match_outside(reference, index)
    towers = [path for path in reference.stacks if path != reference.decoder]
    engine_towers = [path for path in index.stacks if path != index.decoder]
    stacks = {reference.decoder: index.decoder} | _pair(towers, engine_towers)
    children: dict[str, list[str]] = {}
    for path in index.pieces:
        children.setdefault(parent_of(path), []).append(path)
    for path, layer in reference.layers.items():
        if parent_of(path) in stacks:
            engine_layer = f"{stacks[parent_of(path)]}.{last_name(path)}"
            matches[path] = engine_layer
            kinds = {name: layout.kind_of(x) for name, x in layout.parts_of(layer, path).items()}
            matches |= _match_parts(kinds, children.get(engine_layer, []), index)
    return matches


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
        if len(rivals) == len(namesakes) == 1:
            pairs[path] = namesakes[0]
    return pairs


def _match_parts(kinds: Mapping[str, Kind], theirs: list[str], index: Index) -> dict[str, str]:
    our_norms = [path for path, kind in kinds.items() if kind == Kind.NORM]
    their_norms = [path for path in theirs if path in index.norms]
    our_others = [path for path in kinds if path not in our_norms]
    their_others = [path for path in theirs if path not in their_norms]
    return _pair(our_norms, their_norms) | _pair(our_others, their_others)


def _match_outside(reference: Reference, index: Index) -> dict[str, str]:
    prefixes = tuple(f"{stack}." for stack in index.stacks)
    theirs = [path for path in index.pieces if not path.startswith(prefixes)]
    their_decoder = [path for path in theirs if path.startswith(f"{parent_of(index.decoder)}.")]
    their_tower = [path for path in theirs if path not in their_decoder]
    our_decoder = [path for path in reference.outside if is_in_decoder(reference, path)]
    our_tower = [path for path in reference.outside if path not in our_decoder]
    our_norms = [path for path in our_decoder if layout.is_norm(reference.outside[path])]
    their_norms = [path for path in their_decoder if path in index.norms]
    named = _by_name(our_decoder, their_decoder) | _by_name(our_tower, their_tower)
    return named | _pair(our_norms, their_norms)
