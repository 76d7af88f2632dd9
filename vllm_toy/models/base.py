"""What all tower replacements share: the base class, and how images are packed into passes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from vllm_toy.integration.towers import Grid
from vllm_toy.models.layers import ImageLayout
from vllm_toy.ops import hpu
from vllm_toy.ops.hpu import BATCH, LARGEST_BATCHED, bucket_for, buckets_up_to
from vllm_toy.ops.interface import Backend, backend_for
from vllm_toy.ops.portable import to_device


class Replacement(nn.Module):
    """The base of our towers. vLLM builds and loads a tower, and we then change its class."""

    family: ClassVar[str]
    # The model's inputs that only the tower reads, and that it pads before they reach the device.
    pixel_inputs: ClassVar[tuple[str, ...]] = ()

    @property
    def first_weight(self) -> Tensor:
        """The patch embedding's weight, which gives the tower's device and dtype."""
        raise NotImplementedError

    @property
    def has_static_shapes(self) -> bool:
        return backend_for(self.first_weight.device).STATIC_SHAPES

    @property
    def pads_images(self) -> bool:
        return self.has_static_shapes

    def passes(self, grids: Sequence[Grid]) -> list[slice]:
        """Which images go through the blocks together."""
        lengths = [rows * columns for rows, columns in grids]
        return _passes_for(lengths, backend_for(self.first_weight.device))

    @torch.inference_mode()
    def warm_up(self, max_tokens: Callable[[], int]) -> None:
        """Compile every shape now, so that no request has to wait for one.

        `max_tokens` says how many tokens an image can become, for a tower with no limit of its own.
        """
        sizes = self._sizes(max_tokens)
        passes = [[size] for size in sizes]
        passes += [[size] * BATCH for size in sizes if size <= LARGEST_BATCHED]
        config = torch._dynamo.config
        # Past these limits torch stops compiling a function, and only logs a warning. A tower may
        # have two kinds of layer.
        config.recompile_limit += 4 * len(passes)
        config.accumulated_recompile_limit += 4 * len(passes)
        # From the second size on, torch may switch to one graph for all sizes. The first needs
        # its turn on that graph too.
        passes.append(passes[0])
        for lengths in tqdm(passes, desc=f"Warming up {self.family}'s buckets", unit="shape"):
            self._run_blank(lengths)

    def _sizes(self, max_tokens: Callable[[], int]) -> list[int]:
        """The numbers of rows that one image can take."""
        return buckets_up_to(self._max_patches(max_tokens))

    def _max_patches(self, max_tokens: Callable[[], int]) -> int:
        """The most patches that one image can have."""
        raise NotImplementedError

    def _run_blank(self, lengths: list[int]) -> None:
        """Run one pass of blank images with these numbers of patches."""
        raise NotImplementedError

    def _normalised(self, patches: Tensor) -> Tensor:
        """Move `patches`, `[N, C * pixels]`, to the device, normalised, in the tower's dtype."""
        weight = self.first_weight
        # From vLLM 0.35 on, some models leave it to the tower to normalise raw pixels.
        normalise = getattr(self, "input_norm", None)
        if normalise is None:
            return to_device(patches.to(weight.dtype), weight.device)
        return normalise(to_device(patches, weight.device), weight.dtype)

    def _end_graph(self) -> None:
        """On Gaudi, end the lazy graph here, so that all blocks share a compiled one."""
        if self.has_static_shapes:
            hpu.end_graph()


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without copying a single part: on an HPU that is one more graph to compile."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _counts_by_bucket(lengths: Sequence[int]) -> list[int]:
    """The number of images in each pass: a whole batch of one small bucket, or else one."""
    counts = []
    for bucket, run in itertools.groupby(lengths, key=bucket_for):
        count = len(list(run))
        batches = count // BATCH if bucket <= LARGEST_BATCHED else 0
        counts += [BATCH] * batches + [1] * (count - BATCH * batches)
    return counts


def _counts_up_to(limit: int | None, lengths: Sequence[int]) -> list[int]:
    """The number of images in each pass, if they share one up to `limit` patches."""
    counts: list[int] = []
    patches = 0
    for length in lengths:
        if not counts or (limit is not None and patches + length > limit):
            counts.append(0)
            patches = 0
        counts[-1] += 1
        patches += length
    return counts


def _passes_for(lengths: Sequence[int], backend: Backend) -> list[slice]:
    """Split images of these lengths into passes, in their order."""
    counts = (
        _counts_by_bucket(lengths)
        if backend.STATIC_SHAPES
        else _counts_up_to(backend.MAX_PATCHES, lengths)
    )
    edges = [0, *itertools.accumulate(counts)]
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Packing:
    """Where the images of one pass stand in its rows.

    With lengths 6 and 10, they start at rows 0 and 6, or if padded at rows 0 and 128.
    """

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
        """Join one `[length, ...]` tensor for each image into `[N, ...]`, on their device."""
        if not self.is_padded:
            return joined(parts)
        padded = []
        for part, slot in zip(parts, self.slots, strict=True):
            other_axes = (0, 0) * (part.ndim - 1)
            padded.append(F.pad(part, (*other_axes, 0, slot - len(part)), value=filler))
        return joined(padded)

    def images(self, device: torch.device) -> ImageLayout:
        """The layout that lets each patch see only its own image."""
        return self.is_real(device) if self.is_padded else list(self.lengths)

    def is_real(self, device: torch.device) -> Tensor:
        """A mask of the rows that are not padding: `[slot]`, or `[B, slot]` for a batch."""
        lengths = torch.tensor(self.lengths, device="cpu")
        is_real = torch.arange(self.slots[0], device="cpu") < lengths[:, None]
        return is_real.squeeze(0).to(device)

    def split(self, output: Tensor, merged: int = 1) -> list[Tensor]:
        """Each image's rows of `output`, as views. `merged` patches have become one row."""
        places = zip(self.starts, self.lengths, strict=True)
        return [output[start // merged : (start + length) // merged] for start, length in places]
