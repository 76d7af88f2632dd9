"""What all our towers share. vLLM builds a tower and loads it, and it then changes its class."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from vllm_toy.integration.towers import Grid
from vllm_toy.models.packing import passes_for
from vllm_toy.ops import hpu
from vllm_toy.ops.buckets import BATCH, LARGEST_BATCHED, buckets_up_to
from vllm_toy.ops.interface import backend_for
from vllm_toy.ops.transfer import to_device


class Replacement(nn.Module):
    family: ClassVar[str]
    # The model's inputs that only the tower reads, and that it pads before they reach the device.
    pixel_inputs: ClassVar[tuple[str, ...]] = ()

    @property
    def first_weight(self) -> Tensor:
        """That of the patch embedding."""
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
        return passes_for(lengths, backend_for(self.first_weight.device))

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
        raise NotImplementedError

    def _run_blank(self, lengths: list[int]) -> None:
        """One pass of blank images with these numbers of patches."""
        raise NotImplementedError

    def _normalised(self, patches: Tensor) -> Tensor:
        """`[N, C * pixels]` on the device, in the tower's dtype."""
        weight = self.first_weight
        # From vLLM 0.35 on, some models leave it to the tower to normalise raw pixels.
        normalise = getattr(self, "input_norm", None)
        if normalise is None:
            return to_device(patches.to(weight.dtype), weight.device)
        return normalise(to_device(patches, weight.device), weight.dtype)

    def _end_graph(self) -> None:
        if self.has_static_shapes:
            hpu.end_graph()
