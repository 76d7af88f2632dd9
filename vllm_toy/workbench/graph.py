"""A record of the ops that a model ran. Both the exported graph and the hooks feed one."""

import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_toy.workbench.signals import Signal, tensors_in


class NamedParameter(NamedTuple):
    path: str
    value: Tensor


@dataclass(eq=False)
class Node:
    name: str
    op: str  # An ATen op such as "linear", or "input", "parameter" or "buffer".
    module: str
    parents: list["Node"] = field(default_factory=list, repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)
    # Whether it depends on a parameter or a floating-point input. Masks and tables do not.
    carries_signal: bool = field(default=False, repr=False)
    signal: Signal | None = field(default=None, repr=False)
    # The one parameter that it is computed from, if nothing else goes into it.
    parameter: NamedParameter | None = field(default=None, repr=False)


class NodeIO(NamedTuple):
    node: Node
    inputs: dict[str, Any]  # By parent's name.
    output: Any


Filter = str | Sequence[str] | Callable[[Node], bool] | None


def op_name(target: object) -> str:
    """Without the overload: "add" for `aten.add.Tensor`."""
    full_name = getattr(target, "__name__", str(target))
    return full_name.partition(".")[0]


def _passes(node: Node, keep: Filter) -> bool:
    if keep is None:
        return True
    if callable(keep):
        return keep(node)
    patterns = [keep] if isinstance(keep, str) else keep
    labels = (node.name, node.op, node.module)
    return any(fnmatch.fnmatchcase(label, pattern) for pattern in patterns for label in labels)


def _copy_to_host(value: object) -> object:
    """A copy even of what is there already, because a later op may write in place."""
    return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), value)


class Tape:
    def __init__(self, keep: Filter, max_bytes: int) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, NodeIO] = {}
        self.skipped: list[str] = []  # Nodes that passed the filter but not the cap.
        self._keep = keep
        self._room = max_bytes
        self._copies: dict[Node, object] = {}

    def source(self, name: str, op: str, value: object, path: str = "") -> Node:
        """An input, or the parameter or buffer at `path`."""
        node = Node(name, op, module=path.rpartition(".")[0])
        if isinstance(value, Tensor):
            node.carries_signal = value.is_floating_point() and op != "buffer"
            if op == "parameter":
                node.parameter = NamedParameter(path, value.detach())
            elif node.carries_signal:
                node.signal = Signal.of(value)
        self._copies[node] = value
        self.nodes.append(node)
        return node

    def add(
        self, name: str, op: str, module: str, inputs: Mapping[Node, object], output: object
    ) -> Node:
        node = Node(name, op, module, parents=list(inputs))
        for parent in node.parents:
            parent.children.append(node)
        if len(node.parents) == 1:
            node.parameter = node.parents[0].parameter
        node.carries_signal = any(parent.carries_signal for parent in node.parents)
        if node.carries_signal:
            node.signal = Signal.of(output)
        self.nodes.append(node)
        if _passes(node, self._keep):
            self._store(node, inputs, output)
        return node

    def _store(self, node: Node, inputs: Mapping[Node, object], output: object) -> None:
        needed = {**inputs, node: output}
        missing = {maker: value for maker, value in needed.items() if maker not in self._copies}
        size = sum(x.nbytes for x in tensors_in(list(missing.values())))
        if size > self._room:
            self.skipped.append(node.name)
            return
        self._room -= size
        for maker, value in missing.items():
            self._copies[maker] = _copy_to_host(value)
        kept_inputs = {parent.name: self._copies[parent] for parent in inputs}
        self.values[node.name] = NodeIO(node, kept_inputs, self._copies[node])


@dataclass(frozen=True, eq=False)
class Prediction(Mapping[str, NodeIO]):
    """The model's output, and by name the inputs and output of each node that was kept."""

    output: Any
    _values: dict[str, NodeIO] = field(repr=False)
    skipped: list[str] = field(repr=False)

    def __getitem__(self, name: str) -> NodeIO:
        if name in self.skipped:
            raise KeyError(f"{name} did not fit in max_bytes; raise that, or narrow `keep`")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Prediction({len(self)} nodes kept, {len(self.skipped)} past the memory cap)"
