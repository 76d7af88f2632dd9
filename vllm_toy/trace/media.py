"""The pictures, videos and sounds of a request, as the scheduler handed them to a worker."""

from collections.abc import Mapping

import msgspec
import safetensors.torch
from torch import Tensor


class RecordedMedia(msgspec.Struct, frozen=True):
    """One item, after the engine's processor and its cache."""

    request: str  # The scheduler's id.
    modality: str
    identifier: str  # Its key in the encoder cache and the prefix cache.
    offset: int  # Of its tokens in the prompt.
    length: int
    embedded: list[tuple[int, int]]  # The start and stop of each run that the tower fills.
    is_raw: bool  # Its pixels are bytes, which the model rescales and normalises.
    data: bytes  # A safetensors file. An item inside a cached prefix comes without its pixels.

    @staticmethod
    def pack(tensors: Mapping[str, Tensor]) -> bytes:
        return safetensors.torch.save({name: x.contiguous().clone() for name, x in tensors.items()})

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By vLLM's names."""
        return safetensors.torch.load(self.data)
