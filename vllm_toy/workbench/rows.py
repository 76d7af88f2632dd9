"""What the rows of each attention call stand for, under the keys that `vllm-toy diff` matches."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_toy.oracle.rope.spec import Grid
from vllm_toy.trace.parity import image_key, image_rows, token_rows
from vllm_toy.trace.schema import Kind, RowKey

if TYPE_CHECKING:
    from transformers import BatchFeature, PretrainedConfig


def _crops(pixels: Tensor | None) -> list[Tensor]:
    """Each `[channels, height, width]`, or one tensor of patches if the processor cut them."""
    if pixels is None:
        return []
    if pixels.ndim < 4:
        return [pixels]
    return list(pixels.flatten(0, -4))


class Prompt:
    """The tokens and the pictures that a model was given."""

    def __init__(self, inputs: "BatchFeature", config: "PretrainedConfig") -> None:
        self.grids: list[Grid] = []  # Only for a tower that packs its images.
        self._tokens = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        crops = _crops(inputs.get("pixel_values"))
        vision = getattr(config, "vision_config", config)
        if crops and getattr(vision, "model_type", "") == "pixtral":
            # The processor pads images to one size, and the tower packs them without that padding.
            sizes = torch.as_tensor(inputs["image_sizes"]).tolist()
            padded = crops
            crops = []
            for crop, (height, width) in zip(padded, sizes, strict=True):
                crops.append(crop[:, :height, :width])
                self.grids.append((height // vision.patch_size, width // vision.patch_size))
        self._image_keys = [image_key(crop) for crop in crops]

    def kind_of(self, module: str) -> Kind:
        is_in_tower = "vision" in module or "visual" in module
        return "vision" if is_in_tower or not self._tokens else "decoder"

    def row_keys(self, kind: Kind, batch: int, length: int) -> dict[int, RowKey]:
        """For one batch entry of a call with `length` rows. Empty if they are not the prompt's."""
        if kind == "decoder":
            return self._token_rows(length)
        if self.grids:
            return self._packed_rows(length)
        if batch >= len(self._image_keys):
            return {}
        return image_rows([(self._image_keys[batch], length)])

    def _token_rows(self, length: int) -> dict[int, RowKey]:
        if length != len(self._tokens):
            return {}
        return token_rows(self._tokens, length, self._image_keys, range(length))

    def _packed_rows(self, length: int) -> dict[int, RowKey]:
        lengths = [rows * columns for rows, columns in self.grids]
        if sum(lengths) != length:
            return {}
        return image_rows(zip(self._image_keys, lengths, strict=True))
