"""A record of the ops that a model ran. Both the exported graph and the hooks feed one."""

import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_toy.workbench.signals import Signal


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
    parameter: tuple[str, Tensor] | None = field(default=None, repr=False)


class NodeIO(NamedTuple):
    node: Node
    inputs: dict[str, Any]  # By parent's name.
    output: Any


Filter = str | Sequence[str] | Callable[[Node], bool] | None


def _passes(node: Node, keep: Filter) -> bool:
    if keep is None or callable(keep):
        return keep is None or keep(node)
    patterns = [keep] if isinstance(keep, str) else keep
    return any(
        fnmatch.fnmatchcase(text, p) for p in patterns for text in (node.name, node.op, node.module)
    )


class Tape:
    def __init__(self, keep: Filter, max_bytes: int) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, NodeIO] = {}
        self.skipped: list[str] = []  # Nodes that passed the filter but not the cap.
        self._keep, self._room = keep, max_bytes
        self._copies: dict[Node, Any] = {}

    def source(self, name: str, op: str, value: Any, path: str = "") -> Node:
        """An input, or the parameter or buffer at `path`."""
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        node = Node(name, op, path.rpartition(".")[0], carries_signal=is_float and op != "buffer")
        if op == "parameter":
            node.parameter = (path, value.detach())
        elif node.carries_signal:
            node.signal = Signal.of(value)
        self._copies[node] = value
        self.nodes.append(node)
        return node

    def add(self, name: str, op: str, module: str, inputs: Mapping[Node, Any], output: Any) -> Node:
        node = Node(
            name, op, module, list(inputs), carries_signal=any(p.carries_signal for p in inputs)
        )
        for parent in inputs:
            parent.children.append(node)
        if len(inputs) == 1:
            node.parameter = node.parents[0].parameter
        if node.carries_signal:
            node.signal = Signal.of(output)
        self.nodes.append(node)
        if _passes(node, self._keep):
            self._store(node, inputs, output)
        return node

    def _store(self, node: Node, inputs: Mapping[Node, Any], output: Any) -> None:
        new = {
            source: x
            for source, x in {**inputs, node: output}.items()
            if source not in self._copies
        }
        size = sum(x.nbytes for x in tree_leaves(list(new.values())) if isinstance(x, Tensor))
        if size > self._room:
            self.skipped.append(node.name)
            return
        self._room -= size
        # Copies, because a later op may write in place.
        self._copies |= {
            source: tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), x)
            for source, x in new.items()
        }
        self.values[node.name] = NodeIO(
            node, {p.name: self._copies[p] for p in inputs}, self._copies[node]
        )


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
