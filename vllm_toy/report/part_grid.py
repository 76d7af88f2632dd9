"""Lays a model's parts out as a picture: a column for each layer, a row for each of its parts."""

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


class Placed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def layer(self) -> str | None: ...


P = TypeVar("P", bound=Placed)


@dataclass(frozen=True)
class GridRow(Generic[P]):
    label: str
    cells: Sequence[P | None]  # None where a layer has no such part.


@dataclass(frozen=True)
class GridBlock(Generic[P]):
    """A stack of layers, or a run of parts that lie in none."""

    stack: str | None
    layers: Sequence[str]  # Their names within the stack.
    rows: Sequence[GridRow[P]]


def blocks_of(parts: Sequence[P]) -> Iterator[GridBlock[P]]:
    for stack, group in itertools.groupby(parts, _stack_of):
        if stack is None:
            yield GridBlock(None, (), [GridRow(part.name, [part]) for part in group])
        else:
            yield _stack(stack, list(group))


def _stack_of(part: Placed) -> str | None:
    return None if part.layer is None else part.layer.rpartition(".")[0]


def _stack(name: str, parts: Sequence[P]) -> GridBlock[P]:
    layers: dict[str, dict[str, P]] = {}
    labels: list[str] = []
    for layer, group in itertools.groupby(parts, lambda part: part.layer or ""):
        by_label = layers.setdefault(layer, {})
        place = 0
        for part in group:
            label = _label(part, layer, by_label)
            by_label[label] = part
            # Where layers differ, a new row goes after the part before it.
            if label not in labels:
                labels.insert(place, label)
            place = labels.index(label) + 1
    rows = [GridRow(label, [each.get(label) for each in layers.values()]) for label in labels]
    return GridBlock(name, [layer.rpartition(".")[2] for layer in layers], rows)


def _label(part: Placed, layer: str, taken: Container[str]) -> str:
    label = part.name.removeprefix(layer).removeprefix(".") or f"({part.kind})"
    others = (f"{label} #{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([label], others) if each not in taken)
