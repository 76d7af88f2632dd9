"""Finds the layers and parts of any model, transformers' or vLLM's, by where they stand."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn


class PartKind(enum.StrEnum):
    """What a part of a model does. The values appear in reports and traces."""

    EMBEDDING = "embedding"
    NORM = "norm"
    ATTENTION = "attention"
    MLA = "mla"
    LINEAR_ATTENTION = "linear_attention"
    MLP = "mlp"
    EXPERTS = "experts"
    GLUE = "glue"  # What a layer does between its parts.
    LAYER = "layer"  # A layer, or a stack of them, that could not be taken apart.
    VISION = "vision"  # A tower's patch embedding, or a tower that could not be taken apart.
    AUDIO = "audio"  # The same for sound: the convolutions before the layers, or the whole tower.
    PROJECTOR = "projector"
    LOGITS = "logits"


class AttentionTensor(enum.StrEnum):
    """Tensors inside an attention part, which say where in it a fault is."""

    UNROTATED_QUERY = "unrotated_query"
    UNROTATED_KEY = "unrotated_key"
    ROTATED_QUERY = "rotated_query"
    ROTATED_KEY = "rotated_key"
    QUERY = "query"  # These three as the kernel gets them.
    KEY = "key"
    VALUE = "value"
    ATTENDED = "attended"


class PartId(NamedTuple):
    """A part of a model that gets a verdict of its own."""

    name: str  # Its module's path in transformers.
    kind: PartKind
    layer: str | None = None  # The path of the layer that holds it.


LOGITS = PartId("logits", PartKind.LOGITS)


class Point(NamedTuple):
    """A module's input or output, at which the engine and the reference hold the same tensor."""

    module: str
    is_output: bool
    turn: int = 0  # Earlier calls of the module in this pass. A looped model has several.

    @property
    def side(self) -> str:
        return "output" if self.is_output else "input"

    def __str__(self) -> str:
        return f"{self.module}:{in_turn(self.side, self.turn)}"

    @classmethod
    def parse(cls, text: str) -> "Point":
        module, _, slot = text.rpartition(":")
        side, _, turn = slot.partition("#")
        return cls(module, side == "output", int(turn) if turn.isdecimal() else 0)


AT_LOGITS = Point(LOGITS.name, True)


class EngineModules(NamedTuple):
    """An engine's model, by the paths of its modules."""

    decoder: str  # The decoder's list of layers.
    stacks: list[str]  # Every list of layers.
    norms: set[str]
    called: Sequence[str]  # Those that were tapped, in the order of their first calls.


def in_turn(slot: str, turn: int) -> str:
    """Name a module's tensor in one of its calls: `output`, and in the next call `output#1`."""
    return f"{slot}#{turn}" if turn else slot


def common_parent(paths: Iterable[str]) -> str:
    """The path of the innermost module that holds all of these."""
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    return ".".join(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels))


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or "ParallelEmbedding" in type(module).__name__


def scale_inside(module: nn.Module) -> float:
    """The factor by which a table of transformers' multiplies its rows."""
    return float(getattr(module, "embed_scale", None) or 1) if is_embedding(module) else 1.0


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList):
        return False
    return any(len(parts_of(layer)) > 1 and any(map(is_norm, layer.modules())) for layer in module)


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield f"{path}.{name}".removeprefix("."), child


def router_of(layer: nn.Module) -> nn.Module | None:
    """A layer's router, if it stands beside the experts and not in one module with them."""
    children = dict(layer.named_children())
    return children.get("router") if "experts" in children else None


def indexes_experts(module: nn.Module) -> bool:
    """Whether a module of transformers stacks its experts' weights, and indexes those it needs."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")  # Set by its decorator.


def parts_of(layer: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """A layer's norms and children with weights, by path.

    A router counts with its experts, since it may return logits, probabilities or a choice.
    """
    router = router_of(layer)
    children = _children(layer, path)
    return {name: x for name, x in children if x is not router and (has_weights(x) or is_norm(x))}


def _all_stacks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if _is_stack(module):
        yield path, module
        return
    for name, child in _children(module, path):
        yield from _all_stacks(child, name)


def stacks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost lists of layers, without those that only name another list's layers again."""
    found = {path: (stack, set(stack.children())) for path, stack in _all_stacks(model)}
    stacks: dict[str, nn.Module] = {}
    for path, (stack, layers) in found.items():
        is_slice = any(layers < others for _, others in found.values())
        if not is_slice and not any(layers == found[earlier][1] for earlier in stacks):
            stacks[path] = stack
    return stacks


def stacks_like(stacks: Mapping[str, nn.Module], decoder: str) -> list[str]:
    """The lists whose layers are of the decoder's classes. A looped model may alternate two."""
    classes = set(map(type, stacks[decoder].children()))
    return [path for path, x in stacks.items() if set(map(type, x.children())) == classes]


def layers_of(stack: nn.Module, path: str) -> dict[str, nn.Module]:
    """The layers of the stack at `path`, by their own paths."""
    return dict(_children(stack, path))


def _outside(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if _is_stack(module):
        return
    if any(_all_stacks(module)):
        for name, child in _children(module, path):
            yield from _outside(child, name)
    elif has_weights(module) or is_norm(module):
        yield path, module


def outside_stacks(model: nn.Module) -> dict[str, nn.Module]:
    """The largest modules with weights that neither hold a stack nor lie in one.

    A module that is registered twice has only its first path.
    """
    paths: dict[nn.Module, str] = {}
    for path, module in _outside(model, ""):
        paths.setdefault(module, path)
    return {path: module for module, path in paths.items()}


def kind_of(part: nn.Module) -> PartKind:
    """Guess what a module of transformers does, from its class and its weights' names."""
    if is_norm(part):
        return PartKind.NORM
    if is_embedding(part):
        return PartKind.EMBEDDING
    names = " ".join(name for name, _ in part.named_parameters())
    class_name = type(part).__name__.lower()
    if "expert" in names or "expert" in class_name:
        return PartKind.EXPERTS
    if "kv_b_proj" in names:
        return PartKind.MLA
    has_state = any(isinstance(x, nn.Conv1d) for x in part.modules()) or "A_log" in names
    if has_state or "lightning" in class_name:
        return PartKind.LINEAR_ATTENTION
    return PartKind.ATTENTION if "attention" in class_name or "attn" in class_name else PartKind.MLP
