"""Says which part a mismatch at a point belongs to: whatever ran since the last point that both
sides share."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Subject
from vllm_toy.reference import layout
from vllm_toy.reference.layout import AT_LOGITS, LOGITS, PartId, PartKind, Point, parent_of
from vllm_toy.reference.model import ReferenceModel


class Share(NamedTuple):
    part: PartId
    rows: Tensor | None = None  # A mask, or None for all.


class Naming:
    """Follows one subject's forward pass."""

    def __init__(self, reference: ReferenceModel, subject: Subject) -> None:
        self._reference = reference
        self._subject = subject
        self._last: Point | None = None
        self._ran: list[str] = []  # Modules that ended since then.
        self._shared_stacks: set[str] = set()
        self._reached_decoder = False

    def passed(self, point: Point) -> None:
        """The device has nothing at this point."""
        if point.is_output:
            self._ran.append(point.module)

    def met(self, point: Point) -> list[Share]:
        shares = self._shares(point)
        layer = self._layer_of(point.module)
        if layer is not None:
            self._shared_stacks.add(parent_of(layer))
        self._last = point
        self._ran = []
        return shares

    def _shares(self, point: Point) -> list[Share]:
        reference = self._reference
        path = point.module
        unshared = self._unshared_stacks()
        whole = [stack for stack in unshared if stack in reference.decoders]
        if whole:
            return [Share(PartId(whole[0], PartKind.LAYER))]
        if point == AT_LOGITS:
            return [Share(LOGITS)]
        layer = self._layer_of(path)
        if point.is_output and path != layer:
            kind = layout.kind_of(reference.model.get_submodule(path))
            return [Share(PartId(path, kind, layer))]
        if self._is_in_decoder(path) and not self._reached_decoder:
            self._reached_decoder = True
            return self._into_decoder(unshared)
        if unshared:
            return [Share(PartId(unshared[0], PartKind.VISION))]
        outside = [name for name in self._ran if name in reference.outside]
        if outside:
            return [Share(self._outer_part(outside[-1]))]
        layer = layer or self._last_layer()
        if layer is None:
            return [Share(PartId(parent_of(path), PartKind.GLUE))]
        return [Share(PartId(layer, PartKind.LAYER if self._ran else PartKind.GLUE, layer))]

    def _layer_of(self, path: str) -> str | None:
        layers = self._reference.layers
        return next((x for x in (path, parent_of(path)) if x in layers), None)

    def _last_layer(self) -> str | None:
        return None if self._last is None else self._layer_of(self._last.module)

    def _is_in_decoder(self, path: str) -> bool:
        return is_in_decoder(self._reference, path)

    def _unshared_stacks(self) -> list[str]:
        stacks = [parent_of(path) for path in self._ran if path in self._reference.layers]
        return [stack for stack in stacks if stack not in self._shared_stacks]

    def _outer_part(self, path: str) -> PartId:
        if layout.is_norm(self._reference.outside[path]):
            return PartId(path, PartKind.NORM)
        return PartId(path, PartKind.MLP if self._is_in_decoder(path) else PartKind.VISION)

    def _into_decoder(self, unshared: list[str]) -> list[Share]:
        """Text rows come from the embedding, and image rows from the tower."""
        reference = self._reference
        table = reference.model.get_input_embeddings()
        name = next(path for path, module in reference.model.named_modules() if module is table)
        embedding = PartId(name, PartKind.EMBEDDING)
        from_tower = [x for x in self._ran if x in reference.outside and not self._is_in_decoder(x)]
        is_image = self._image_rows()
        if not is_image.any() or not (from_tower or unshared):
            return [Share(embedding)]
        if unshared:
            features = PartId(unshared[0], PartKind.VISION)
        else:
            features = PartId(from_tower[-1], PartKind.PROJECTOR)
        return [Share(features, is_image), Share(embedding, ~is_image)]

    def _image_rows(self) -> Tensor:
        token_ids = self._subject.token_ids
        image_token = getattr(self._reference.model.config, "image_token_id", None)
        if image_token is None:
            return torch.zeros_like(token_ids, dtype=torch.bool)
        return token_ids == image_token


def is_in_decoder(reference: ReferenceModel, path: str) -> bool:
    """Whether this module's rows are tokens, and not patches."""
    return path == LOGITS.name or path.startswith(f"{reference.text_model}.")
