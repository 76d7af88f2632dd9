"""Where on a token's way through the reference the device has a tensor to compare.

Such a place is a station. Between modules the reference then goes on from the device's tensor.
Of attention it computes only Q, K and V, and takes the result from the device, so no token needs
its history. With attention's stations alone, this is a token's path through a compiled model.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules import activations as readings
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference import layout
from vllm_toy.reference.layout import (
    AT_LOGITS,
    LOGITS,
    AttentionTensor,
    PartId,
    PartKind,
    Point,
    parent_of,
)
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import Noise
from vllm_toy.reference.routing import Choice
from vllm_toy.reference.run import Attending, Observer
from vllm_toy.reference.source import NoReference

_WITH_STATE = (PartKind.ATTENTION, PartKind.MLA, PartKind.LINEAR_ATTENTION)
_FAR_OFF = 0.3
_CLOSE = 0.1


@dataclass(eq=False)
class Station:
    """Tensors are `[n, width]`, in float32."""

    point: Point
    inner: AttentionTensor | None  # Inside an attention part, whose input `point` is.
    parts: tuple[PartId, ...]  # What ran since the last station.
    expected: Tensor
    got: Tensor
    is_followed: bool  # The reference goes on from `got`.
    choices: list[Choice]  # Of the routers since the last station.

    @property
    def name(self) -> str:
        if self.inner is None:
            return str(self.point)
        return f"{self.point.module}:{layout.in_turn(self.inner, self.point.turn)}"


class Parts(NamedTuple):
    """The reference's decoder, by the paths of its modules."""

    by_path: Mapping[str, PartId]
    has_router: bool
    embedding: PartId | None = None
    scales: Mapping[str, float] = {}  # That tables apply inside, by path.
    rounding: float = 0.0

    @classmethod
    def of(cls, reference: ReferenceModel) -> "Parts":
        by_path = {}
        for path, module in reference.outside.items():
            by_path[path] = PartId(path, layout.kind_of(module))
            if module is reference.model.get_output_embeddings():
                by_path[path] = LOGITS
        for layer, module in reference.layers.items():
            for path, part in layout.parts_of(module, layer).items():
                by_path[path] = PartId(path, layout.kind_of(part), layer)
        has_router = any(part.kind == PartKind.EXPERTS for part in by_path.values())
        table = reference.model.get_input_embeddings()
        embedding = next(
            (by_path[path] for path, x in reference.outside.items() if x is table), None
        )
        scales = {path: layout.scale_inside(x) for path, x in reference.outside.items()}
        return cls(by_path, has_router, embedding, scales, reference.roundings.of_ops)


@dataclass(frozen=True)
class Route:
    parts: Parts
    sample: Sample
    matches: Mapping[str, str]  # The engine's path for each of the reference's that is compared.
    columns: Tensor  # [n, k]: the logits that are compared
    left_out: Collection[AttentionTensor] = ()
    unshared: frozenset[Point] = frozenset()  # The engine's tensor there means something else.

    @functools.cached_property
    def has_same_layers(self) -> bool:
        """Whether the engine numbers its layers as transformers does."""
        layers = {path: part.layer for path, part in self.parts.by_path.items() if part.layer}
        return all(layers[path] in self.matches for path in self.matches if path in layers)

    @functools.cached_property
    def with_hidden_norms(self) -> set[str | None]:
        """Layers in which the engine fuses a norm into another op, so that no tap sees it."""
        norms = [part for part in self.parts.by_path.values() if part.kind == PartKind.NORM]
        return {part.layer for part in norms if part.name not in self.matches}


@dataclass
class Followed:
    """What one run met."""

    stations: list[Station] = field(default_factory=list)
    parts: dict[PartId, None] = field(default_factory=dict)  # All that ran, in order.
    with_state: set[PartId] = field(default_factory=set)  # They need a history.


class Follower(Observer):
    """`first` is the exact run's, whose tensors of the device are used again."""

    def __init__(self, route: Route, noise: Noise, first: "Follower | None" = None) -> None:
        self.followed = Followed()
        self._route = route
        self._noise = noise
        self._held: dict[tuple[Point, AttentionTensor | None], Tensor | None] = (
            first._held if first else {}
        )
        self._pending: dict[PartId, None] = {}
        self._part: PartId | None = None  # The one that runs, or ran last.
        self._is_supplied = False
        self._entered: Point | None = None  # The input of that part.
        self._depth = -1  # Of the layer that runs. In a looped model, every turn counts.

    def visit(self, point: Point, x: Tensor) -> None:
        if point == AT_LOGITS:
            self._at_logits(x[0])
            return
        part = self._route.parts.by_path.get(point.module)
        if part is None:
            if not point.is_output:  # Of a layer.
                self._depth = max(self._depth + 1, int(layout.last_name(point.module)))
            return
        if not point.is_output:
            self._enter(part, point)
        elif part.kind in _WITH_STATE and not self._is_supplied:
            self._leave_with_state(part, point, x)
            return
        else:
            self._ran(part)
        got = self._of_module(point, x)
        if got is None:
            return
        waiting = {}
        if point.is_output and part.kind == PartKind.EMBEDDING:  # It reads only ids.
            waiting = {other: None for other in self._pending if other != part}
            self._pending = {part: None}
        self._note(point, None, x.reshape(got.shape).clone(), got, is_followed=True)
        x.copy_(got.view(x.shape))
        self._pending = waiting

    def supplied(self, call: Attending) -> Tensor | None:
        part = self._part
        point = self._entered
        if part is None or point is None or self._is_supplied or not self._route.has_same_layers:
            return None
        depth = self._depth
        attended = self._route.sample.of_kernel(depth, AttentionTensor.ATTENDED)
        _, num_heads, num_rows, _ = call.query.shape
        if attended is None or attended.shape != (num_rows, num_heads, call.value.shape[-1]):
            return None
        self._ran(part)
        expected = _operands(call)
        if (point, AttentionTensor.VALUE) not in self._held:
            self._held.update(self._of_kernel(point, depth, expected))
        for inner, x in expected.items():
            got = self._held[point, inner]
            if got is not None:
                self._note(point, inner, x.flatten(1), got.flatten(1), is_followed=False)
        self._pending = {}
        self._is_supplied = True
        return attended[None].clone()

    def _enter(self, part: PartId, point: Point) -> None:
        before = self._part
        embedding = self._route.parts.embedding
        if before is not None and before.layer is not None:
            self._ran(PartId(before.layer, PartKind.GLUE, before.layer))
        elif part.layer is not None and embedding is not None and embedding in self._pending:
            # The first layer's input is the embedding's result, whatever else ran in between.
            self._pending[embedding] = self._pending.pop(embedding)
        self._part = part
        self._entered = point
        self._is_supplied = False

    def _leave_with_state(self, part: PartId, point: Point, x: Tensor) -> None:
        """The part ran without its history. As NaN, its result keeps what follows from a verdict.

        That lasts until the device's tensor replaces the stream, at the next norm. Where no tap
        sees that norm, the reference goes on from the device's result of this part instead.
        """
        self._ran(part)
        self.followed.with_state.add(part)
        x.fill_(math.nan)
        got = self._of_module(point, x) if part.layer in self._route.with_hidden_norms else None
        if got is not None:
            x.copy_(got.view(x.shape))
            self._pending = {}

    def _ran(self, part: PartId) -> None:
        self._pending[part] = None
        self.followed.parts[part] = None

    def _of_module(self, point: Point, x: Tensor) -> Tensor | None:
        if (point, None) not in self._held:
            self._held[point, None] = self._read(point, x.flatten(0, -2))
        return self._held[point, None]

    def _read(self, point: Point, expected: Tensor) -> Tensor | None:
        route = self._route
        path = None if point in route.unshared else route.matches.get(point.module)
        hidden = None if path is None else route.sample.of_module(path, point.side, point.turn)
        if path is None or hidden is None or hidden[0].shape != expected.shape:
            return None
        residual = route.sample.of_module(path, f"{point.side}_residual", point.turn)
        if residual is not None and len(hidden) == 1:  # Only norms have one, and they add it.
            return hidden[0] + residual[0]
        held = readings.Held(hidden, residual)
        scale = route.parts.scales.get(point.module, 1.0)
        is_reduced = functools.partial(self._ranks_agree_after, point, path)
        reading = held.likeliest(expected, scale, is_reduced)
        return held.read(reading)[0]

    def _ranks_agree_after(self, point: Point, path: str) -> bool | None:
        route = self._route
        called = route.sample.called
        parts = route.parts.by_path.values()
        norms = {route.matches.get(part.name, "") for part in parts if part.kind == PartKind.NORM}
        is_before = path in norms and not point.is_output
        later = called[called.index(path) + (not is_before) :]
        read = functools.partial(route.sample.of_module, turn=point.turn)
        return readings.ranks_agree_next(later, norms, read, route.parts.rounding)

    def _of_kernel(
        self, point: Point, depth: int, expected: Mapping[AttentionTensor, Tensor]
    ) -> dict[tuple[Point, AttentionTensor | None], Tensor | None]:
        sample = self._route.sample
        held = {}
        for inner, x in expected.items():
            got = sample.of_kernel(depth, inner)
            if got is not None and got.shape == x.shape and inner not in self._route.left_out:
                held[inner] = got * sample.scales[depth] if inner == AttentionTensor.QUERY else got
        held |= _reordered(held, expected)
        return {(point, inner): held.get(inner) for inner in expected}

    def _at_logits(self, logits: Tensor) -> None:
        self._ran(LOGITS)
        sample = self._route.sample
        if not sample.called and max(sample.scales, default=-1) > self._depth:
            raise NoReference("the engine's layers do not line up with transformers'")
        tensors = self._route.sample.tensors
        if keys.LOGITS not in tensors:
            return
        columns = self._route.columns
        expected = logits.gather(1, columns)
        # A row whose reference is not finite is not judged.
        expected[~tensors[keys.HAS_LOGITS]] = math.nan
        got = tensors[keys.LOGITS].gather(1, columns).float()
        self._note(AT_LOGITS, None, expected, got, is_followed=False)

    def _note(
        self,
        point: Point,
        inner: AttentionTensor | None,
        expected: Tensor,
        got: Tensor,
        is_followed: bool,
    ) -> None:
        choices = self._noise.choices
        self._noise.choices = []
        parts = tuple(self._pending) or (_between(self._route.parts, point),)
        station = Station(point, inner, parts, expected, got, is_followed, choices)
        self.followed.stations.append(station)


def _between(parts: Parts, point: Point) -> PartId:
    """Whose doing it is if one module's input is not the output of the one before."""
    layer = parent_of(point.module)
    part = parts.by_path.get(point.module, LOGITS)
    return PartId(layer, PartKind.GLUE, layer) if part.layer else part


def _operands(call: Attending) -> dict[AttentionTensor, Tensor]:
    """Each `[n, heads, D]`. Models differ in whether Q or the kernel carries the scale."""
    scale = call.options.get("scaling")
    if not isinstance(scale, int | float):
        scale = call.query.shape[-1] ** -0.5
    operands = {
        AttentionTensor.QUERY: call.query * scale,
        AttentionTensor.KEY: call.key,
        AttentionTensor.VALUE: call.value,
    }
    return {inner: x[0].transpose(0, 1) for inner, x in operands.items()}


def _reordered(
    held: Mapping[AttentionTensor, Tensor], expected: Mapping[AttentionTensor, Tensor]
) -> dict[AttentionTensor, Tensor]:
    """vLLM sorts the RoPE pairs of some families into halves, in Q and K alike. Logits stay."""
    rotated = {
        inner: held[inner]
        for inner in (AttentionTensor.QUERY, AttentionTensor.KEY)
        if inner in held
    }
    if not rotated or any(_distance(x, expected[inner]) < _FAR_OFF for inner, x in rotated.items()):
        return {}
    paired = {inner: torch.stack(x.chunk(2, -1), -1).flatten(-2) for inner, x in rotated.items()}
    fits = all(_distance(x, expected[inner]) < _CLOSE for inner, x in paired.items())
    return paired if fits else {}


def _distance(got: Tensor, expected: Tensor) -> float:
    return float(torch.dist(got, expected) / expected.norm())
