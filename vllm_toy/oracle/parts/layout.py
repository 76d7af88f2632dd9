"""Finds the layers and parts of any model, transformers' or vLLM's, by where they stand."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn


class Kind(enum.StrEnum):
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
    PROJECTOR = "projector"
    LOGITS = "logits"


class Inner(enum.StrEnum):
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
    name: str
    kind: Kind
    layer: str | None = None


LOGITS = PartId("logits", Kind.LOGITS)


class Point(NamedTuple):
    """A place in the forward pass where both sides hold the same tensor."""

    module: str
    is_output: bool

    def __str__(self) -> str:
        return f"{self.module}:{'output' if self.is_output else 'input'}"

    @classmethod
    def parse(cls, text: str) -> "Point":
        module, _, side = text.rpartition(":")
        return cls(module, side == "output")


AT_LOGITS = Point(LOGITS.name, True)


class EngineModules(NamedTuple):
    """An engine's model, by the paths of its modules."""

    decoder: str  # The decoder's list of layers.
    stacks: list[str]  # Every list of layers.
    norms: set[str]
    called: Sequence[str]  # Those that were tapped, in the order of their first calls.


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


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList):
        return False
    return any(len(parts_of(layer)) > 1 and any(map(is_norm, layer.modules())) for layer in module)


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield f"{path}.{name}".removeprefix("."), child


def parts_of(layer: nn.Module, path: str = "") -> dict[str, nn.Module]:
    children = _children(layer, path)
    return {name: x for name, x in children if has_weights(x) or is_norm(x)}


def stacks_of(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The outermost lists of layers."""
    if _is_stack(module):
        return {path: module}
    stacks: dict[str, nn.Module] = {}
    for name, child in _children(module, path):
        stacks |= stacks_of(child, name)
    return stacks


def layers_of(stack: nn.Module, path: str) -> dict[str, nn.Module]:
    return dict(_children(stack, path))


def outside_stacks(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The largest modules with weights that neither hold a stack nor lie in one."""
    if _is_stack(module):
        return {}
    if not stacks_of(module):
        return {path: module} if has_weights(module) or is_norm(module) else {}
    found: dict[str, nn.Module] = {}
    for name, child in _children(module, path):
        found |= outside_stacks(child, name)
    return found


def kind_of(part: nn.Module) -> Kind:
    """Of a module of transformers. It only labels the part, which is judged like any other."""
    if is_norm(part):
        return Kind.NORM
    if is_embedding(part):
        return Kind.EMBEDDING
    names = " ".join(name for name, _ in part.named_parameters())
    if "expert" in names:
        return Kind.EXPERTS
    if "kv_b_proj" in names:
        return Kind.MLA
    class_name = type(part).__name__.lower()
    has_state = any(isinstance(x, nn.Conv1d) for x in part.modules()) or "A_log" in names
    if has_state or "lightning" in class_name:
        return Kind.LINEAR_ATTENTION
    return Kind.ATTENTION if "attention" in class_name or "attn" in class_name else Kind.MLP
