"""The graph of the ops that a model ran, with the health of each result and copies of some."""

import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_toy.oracle.attention.comparison.health import DEAD_RMS, MANY_ZEROS

Symptom = Literal["non_finite", "dead", "many_zeros"]


class TensorHealth(NamedTuple):
    """Whether a tensor is not finite, nearly zero, or full of exact zeros."""

    non_finite: bool
    dead: bool
    many_zeros: bool
    zero_rows: bool  # Many whole vectors along the last axis are zero.

    @classmethod
    def of(cls, value: object) -> "TensorHealth | None":
        """Measure all floating-point tensors in `value` together. None if it has none."""
        healths = [_measure(x) for x in tensors_in(value) if x.is_floating_point() and x.numel()]
        if not healths:
            return None
        return cls(
            non_finite=any(health.non_finite for health in healths),
            dead=any(health.dead for health in healths),
            many_zeros=any(health.many_zeros for health in healths),
            zero_rows=any(health.zero_rows for health in healths),
        )

    def shows(self, symptom: Symptom) -> bool:
        return getattr(self, symptom)


def _measure(x: Tensor) -> TensorHealth:
    rms = float(torch.linalg.vector_norm(x.float())) / x.numel() ** 0.5
    # A finite norm saves a pass. An infinite one may be the norm's own overflow.
    non_finite = not rms < torch.inf and not x.isfinite().all()
    many_zeros = int(x.count_nonzero()) <= (1 - MANY_ZEROS) * x.numel()
    zero_rows = many_zeros and bool((~x.any(dim=-1)).float().mean() >= MANY_ZEROS)
    return TensorHealth(non_finite, dead=rms < DEAD_RMS, many_zeros=many_zeros, zero_rows=zero_rows)


class NamedParameter(NamedTuple):
    path: str
    value: Tensor


@dataclass(eq=False)
class Node:
    """An op that ran, or an input, parameter or buffer of the model."""

    name: str
    op: str  # An ATen op such as "linear", or "input", "parameter" or "buffer".
    module: str
    parents: list["Node"] = field(default_factory=list, repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)
    # Whether it depends on a parameter or a floating-point input. Masks and tables do not.
    carries_values: bool = field(default=False, repr=False)
    health: TensorHealth | None = field(default=None, repr=False)
    # The one parameter that it is computed from, if nothing else goes into it.
    parameter: NamedParameter | None = field(default=None, repr=False)


class NodeIO(NamedTuple):
    """What a node took and gave, copied to the host."""

    node: Node
    inputs: dict[str, Any]  # By parent's name.
    output: Any


NodeFilter = str | Sequence[str] | Callable[[Node], bool] | None


class OpGraph:
    """Collects the nodes of one run, and the values of those in `keep`, up to `max_bytes`."""

    def __init__(self, keep: NodeFilter, max_bytes: int) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, NodeIO] = {}
        self.skipped: list[str] = []  # Nodes that passed the filter but not the cap.
        self._keep = keep
        self._room = max_bytes
        self._copies: dict[Node, object] = {}

    def add_source(self, name: str, op: str, value: object, path: str = "") -> Node:
        """Add an input, or the parameter or buffer at `path`."""
        node = Node(name, op, module=path.rpartition(".")[0])
        if isinstance(value, Tensor):
            node.carries_values = value.is_floating_point() and op != "buffer"
            if op == "parameter":
                node.parameter = NamedParameter(path, value.detach())
            elif node.carries_values:
                node.health = TensorHealth.of(value)
        self._copies[node] = value
        self.nodes.append(node)
        return node

    def add_op(
        self, name: str, op: str, module: str, inputs: Mapping[Node, object], output: object
    ) -> Node:
        """Add an op. `inputs` are its arguments, by the node that made each."""
        node = Node(name, op, module, parents=list(inputs))
        for parent in node.parents:
            parent.children.append(node)
        if len(node.parents) == 1:
            node.parameter = node.parents[0].parameter
        node.carries_values = any(parent.carries_values for parent in node.parents)
        if node.carries_values:
            node.health = TensorHealth.of(output)
        self.nodes.append(node)
        if _is_kept(node, self._keep):
            self._store(node, inputs, output)
        return node

    def _store(self, node: Node, inputs: Mapping[Node, object], output: object) -> None:
        needed = {**inputs, node: output}
        missing = {
            producer: value for producer, value in needed.items() if producer not in self._copies
        }
        size = sum(x.nbytes for x in tensors_in(list(missing.values())))
        if size > self._room:
            self.skipped.append(node.name)
            return
        self._room -= size
        for producer, value in missing.items():
            self._copies[producer] = _copy_to_host(value)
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


def _is_kept(node: Node, keep: NodeFilter) -> bool:
    if keep is None:
        return True
    if callable(keep):
        return keep(node)
    patterns = [keep] if isinstance(keep, str) else keep
    labels = (node.name, node.op, node.module)
    return any(fnmatch.fnmatchcase(label, pattern) for pattern in patterns for label in labels)


def _copy_to_host(value: object) -> object:
    """Copy all tensors, even those on the host, because a later op may write in place."""
    return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), value)


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in `value`, at any depth of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
