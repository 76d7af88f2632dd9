"""Says which parts an error at a point belongs to: those that ran since the last comparison."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.reference.layout import PartId, PartKind, Point, parent_of
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import MODALITIES_OF, Stream

_TOWER_KINDS = {Stream.IMAGE: PartKind.VISION, Stream.AUDIO: PartKind.AUDIO}


class Charge(NamedTuple):
    """The one part under whose name some rows of a comparison are reported."""

    part: PartId
    rows: Tensor | None = None  # A mask, or None for all.


class Attribution:
    """Follows one forward pass, and keeps the parts that no comparison has covered yet."""

    def __init__(self, reference: ReferenceModel, token_ids: Tensor) -> None:
        self.parts: dict[PartId, None] = {}  # All that have run, in order.
        self._modules = reference.modules
        self._placeholders = reference.checkpoint.placeholder_ids
        self._token_ids = token_ids
        self._pending: dict[PartId, None] = {}  # In order. A layer that has ended is one too.
        self._entered: PartId | None = None  # The part that runs, or ran last.
        self._last_layer: str | None = None  # That of the last comparison.
        self._compared_stacks: set[str] = set()
        self._reached_decoder = False

    def reach(self, point: Point) -> None:
        """Note that the pass has come to `point`."""
        modules = self._modules
        if point.module in modules.layers:
            if point.is_output:
                self._pending[PartId(point.module, PartKind.LAYER, point.module)] = None
        elif point.is_output:
            self.ran(self._part_at(point))
        else:
            self._enter(self._part_at(point))

    def ran(self, part: PartId) -> None:
        self._pending[part] = None
        self.parts[part] = None

    def forget(self) -> None:
        """Note that the reference goes on from the device's tensor, so no error is carried on."""
        self._pending = {}

    def settle(self, point: Point) -> tuple[tuple[PartId, ...], list[Charge]]:
        """Close a comparison at `point`. Return the parts that it covers, and whom it charges."""
        charges = self._charges(point)
        self._last_layer = self._modules.layer_of(point.module)
        if self._last_layer is not None:
            self._compared_stacks.add(parent_of(self._last_layer))
        own = self._part_at(point)
        if point.is_output and own.kind == PartKind.EMBEDDING:
            del self._pending[own]  # It reads only ids, so the others still wait for a comparison.
            return (own,), charges
        covered = tuple(part for part in self._pending if part.kind != PartKind.LAYER)
        self.forget()
        if not covered:  # One module's input is not the output of the one before.
            covered = (_glue(own.layer) if own.layer else own,)
        return covered, charges

    def _part_at(self, point: Point) -> PartId:
        if point.module in self._modules.layers:
            return _glue(point.module)
        part = self._modules.parts.get(point.module)
        return self._modules.output if part is None else part.id

    def _enter(self, part: PartId) -> None:
        before = self._entered
        embedding = self._modules.embedding
        if before is not None and before.layer is not None:
            self.ran(_glue(before.layer))
        elif part.layer is not None and embedding in self._pending:
            # The first layer's input is the embedding's result, whatever else ran in between.
            self._pending[embedding] = self._pending.pop(embedding)
        self._entered = part

    def _charges(self, point: Point) -> list[Charge]:
        """Where the two sides share no point inside a layer or a stack, that is one part."""
        modules = self._modules
        path = point.module
        ended = [x for x in self._pending if x.kind != PartKind.GLUE and x.name != path]
        stacks = [parent_of(x.name) for x in ended if x.kind == PartKind.LAYER]
        whole = [stack for stack in stacks if stack not in self._compared_stacks]
        for stack in whole:
            if stack in modules.decoders:
                return [Charge(PartId(stack, PartKind.LAYER))]
        if point.is_output and path not in modules.layers:
            return [Charge(self._part_at(point))]
        outside = [part for part in ended if part.name in modules.outside]
        if modules.has_tokens(path) and not self._reached_decoder:
            self._reached_decoder = True
            return self._into_decoder(whole, outside)
        if whole:
            return [Charge(self._labelled(whole[0], PartKind.LAYER))]
        if outside:
            last = outside[-1]
            is_norm = last.kind == PartKind.NORM
            return [Charge(last if is_norm else self._labelled(last.name, PartKind.MLP))]
        layer = modules.layer_of(path) or self._last_layer
        if layer is None:
            return [Charge(PartId(parent_of(path), PartKind.GLUE))]
        return [Charge(PartId(layer, PartKind.LAYER, layer) if ended else _glue(layer))]

    def _labelled(self, path: str, otherwise: PartKind) -> PartId:
        return PartId(path, _TOWER_KINDS.get(self._modules.stream_of(path), otherwise))

    def _into_decoder(self, whole: list[str], outside: list[PartId]) -> list[Charge]:
        """Text rows come from the embedding, and a placeholder's row from its modality's tower."""
        modules = self._modules
        projectors = [part.name for part in outside if not modules.has_tokens(part.name)]
        charges = []
        is_text = torch.ones_like(self._token_ids, dtype=torch.bool)
        for stream, modalities in MODALITIES_OF.items():
            tokens = [self._placeholders[x] for x in modalities if x in self._placeholders]
            rows = torch.isin(self._token_ids, self._token_ids.new_tensor(tokens))
            streams = (stream, Stream.OTHER)
            towers = [x for x in whole if modules.stream_of(x) in streams]
            own = [x for x in projectors if modules.stream_of(x) in streams]
            if not rows.any() or not (towers or own):
                continue
            if towers:
                charges.append(Charge(self._labelled(towers[0], PartKind.LAYER), rows))
            else:
                charges.append(Charge(PartId(own[-1], PartKind.PROJECTOR), rows))
            is_text &= ~rows
        return [*charges, Charge(modules.embedding, is_text if charges else None)]


def _glue(layer: str) -> PartId:
    return PartId(layer, PartKind.GLUE, layer)
