"""Which images go through a tower's blocks together, and where their patches stand."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.models.layers import Images
from vllm_toy.ops.buckets import BATCH, LARGEST_BATCHED, bucket_for
from vllm_toy.ops.interface import Backend


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Even a single part would be copied, which on an HPU is one more graph to compile."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _by_bucket(lengths: Sequence[int]) -> list[int]:
    counts = []
    for bucket, run in itertools.groupby(lengths, key=bucket_for):
        count = len(list(run))
        batches = count // BATCH if bucket <= LARGEST_BATCHED else 0
        counts += [BATCH] * batches + [1] * (count - BATCH * batches)
    return counts


def _up_to(limit: int | None, lengths: Sequence[int]) -> list[int]:
    counts: list[int] = []
    patches = 0
    for length in lengths:
        if not counts or (limit is not None and patches + length > limit):
            counts.append(0)
            patches = 0
        counts[-1] += 1
        patches += length
    return counts


def passes_for(lengths: Sequence[int], backend: Backend) -> list[slice]:
    """The images of each pass. They keep their order."""
    counts = _by_bucket(lengths) if backend.STATIC_SHAPES else _up_to(backend.MAX_PATCHES, lengths)
    edges = [0, *itertools.accumulate(counts)]
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Packing:
    """One pass. With lengths 6 and 10, the images start at rows 0 and 6, or padded at 0 and 128."""

    lengths: Sequence[int]
    is_padded: bool

    @property
    def slots(self) -> list[int]:
        """The rows that each image takes."""
        return [bucket_for(length) if self.is_padded else length for length in self.lengths]

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.slots[:-1])]

    def join(self, parts: Sequence[Tensor], filler: int = 0) -> Tensor:
        """One `[length, ...]` tensor for each image becomes `[N, ...]`, on their device."""
        if not self.is_padded:
            return joined(parts)
        padded = []
        for part, slot in zip(parts, self.slots, strict=True):
            other_axes = (0, 0) * (part.ndim - 1)
            padded.append(F.pad(part, (*other_axes, 0, slot - len(part)), value=filler))
        return joined(padded)

    def images(self, device: torch.device) -> Images:
        """What lets each patch see its own image."""
        return self.is_real(device) if self.is_padded else list(self.lengths)

    def is_real(self, device: torch.device) -> Tensor:
        """`[slot]`, or `[B, slot]` for a batch."""
        lengths = torch.tensor(self.lengths, device="cpu")
        is_real = torch.arange(self.slots[0], device="cpu") < lengths[:, None]
        return is_real.squeeze(0).to(device)

    def split(self, output: Tensor, merged: int = 1) -> list[Tensor]:
        """Each image's rows of `output`, as views. `merged` patches have become one row."""
        places = zip(self.starts, self.lengths, strict=True)
        return [output[start // merged : (start + length) // merged] for start, length in places]
