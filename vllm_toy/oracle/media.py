"""Compares the tensors that an engine made of one picture, video or sound with transformers'.

Two libraries that resize or resample round differently, so pixels and features get a tolerance.
Grids, sizes, masks and times get none.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Mapping[str, Tensor]  # One item's, by transformers' names.
_RUN = 8  # Consecutive values. One wrong patch fills a run, and the halo of an edge does not.
_LARGEST_NORMALISED = 16  # Pixels beyond it are bytes.
_LEAST_RANGE = 2  # That of pixels normalised by a mean and a deviation of 0.5.
_LEVELS = 255
_CHANNELS = 3


class Tolerance(NamedTuple):
    """Limits on the error, in 255ths of the values' range."""

    mean: float
    local: float  # On its median in any run of consecutive values.


# docs/benchmarks.md has the differences between sound libraries that these leave room for.
RESIZED = Tolerance(mean=1.0, local=32.0)
RESAMPLED = Tolerance(mean=1.0, local=math.inf)  # Filters differ freely at the highest pitch.
SAME_SAMPLES = Tolerance(mean=0.1, local=1.0)


class Difference(NamedTuple):
    """How one of the engine's tensors differs from transformers'."""

    name: str
    found: Tensor  # Both in float32 and of one shape, without padding that only one has.
    expected: Tensor
    is_signal: bool  # It holds pixels or features of sound.
    is_exact: bool  # They differ at most by the rounding to the engine's dtype.
    ratio: float  # The error over its tolerance.

    @property
    def max_abs_error(self) -> float:
        return float((self.found - self.expected).abs().nan_to_num(math.inf).max())

    @property
    def relative_error(self) -> float:
        error = (self.found - self.expected).norm() / self.expected.norm()
        return float(error.nan_to_num(0.0 if self.is_exact else math.inf, math.inf))


class Comparison(NamedTuple):
    """The result on the tensors that both sides have."""

    differences: list[Difference]
    misshapen: list[str]  # Those whose shapes do not fit each other.

    @property
    def wrong(self) -> list[Difference]:
        return [each for each in self.differences if each.ratio > 1]

    @property
    def has_signal(self) -> bool:
        return any(each.is_signal for each in self.differences)

    @property
    def matches(self) -> bool:
        return self.has_signal and not self.wrong and not self.misshapen


def compare(found: Tensors, expected: Tensors, tolerance: Tolerance) -> Comparison:
    comparison = Comparison([], [])
    for name in sorted(found.keys() & expected.keys()):
        difference = _difference(name, found[name], expected[name], tolerance)
        if difference is None:
            comparison.misshapen.append(name)
        else:
            comparison.differences.append(difference)
    return comparison


def is_signal(x: Tensor) -> bool:
    """Whether a tensor of transformers' processor holds pixels or features of sound."""
    return x.ndim > 1 and (x.is_floating_point() or x.dtype == torch.uint8)


def _difference(
    name: str, found: Tensor, expected: Tensor, tolerance: Tolerance
) -> Difference | None:
    pair = aligned(found, expected)
    if pair is None:
        return None
    ours, theirs = (x.float() for x in pair)
    excess = (ours - theirs).abs()
    if found.is_floating_point():
        limits = torch.finfo(found.dtype)
        excess = (excess - limits.eps * (theirs.abs() + limits.tiny)).clamp(min=0)
    excess = excess.nan_to_num(math.inf, math.inf)
    is_exact = not excess.any()
    ratio = 0.0 if is_exact else math.inf
    if not is_exact and is_signal(expected):
        ratio = _over_tolerance(excess, theirs, tolerance)
    return Difference(name, ours, theirs, is_signal(expected), is_exact, ratio)


def _over_tolerance(error: Tensor, expected: Tensor, tolerance: Tolerance) -> float:
    is_bytes = expected.abs().max() > _LARGEST_NORMALISED
    extent = max(float(expected.max() - expected.min()), _LEVELS if is_bytes else _LEAST_RANGE)
    levels = error.flatten() * (_LEVELS / extent)
    # Padding may be most of a tensor, as when a second of sound fills a window of thirty.
    padding = expected.flatten()[-1]
    is_content = ((expected != padding) | (error > 0)).flatten()
    mean = float(levels[is_content].mean())
    runs = F.pad(levels, (0, -len(levels) % _RUN)).view(-1, _RUN)
    local = float(runs.median(dim=1).values.max())
    return max(mean / tolerance.mean, local / tolerance.local)


def aligned(found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor] | None:
    """Give both one shape, without leading axes of one and without padding. None if none fits."""
    if not found.numel() or not expected.numel():
        return None
    ndim = max(1, found.ndim, expected.ndim)
    pair = [x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in (found, expected)]
    corner = corner_of([min(sizes) for sizes in zip(*(x.shape for x in pair), strict=True)])
    for x in pair:
        is_outside = torch.ones_like(x, dtype=torch.bool)
        is_outside[corner] = False
        outside = x[is_outside]
        if (outside != outside[:1]).any():
            return None
    return pair[0][corner], pair[1][corner]


def corner_of(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)


def by_channel(pixels: Tensor) -> Tensor | None:
    """Regroup `[..., 3, height, width]` or `[patches, 3 * n]` as `[any, 3, values]`."""
    if pixels.ndim > 2 and pixels.shape[-3] == _CHANNELS:
        return pixels.reshape(-1, _CHANNELS, pixels.shape[-2] * pixels.shape[-1])
    if pixels.ndim == 2 and pixels.shape[1] % _CHANNELS == 0:
        return pixels.reshape(len(pixels), _CHANNELS, -1)
    return None


def fit_channels(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and offset, each `[3, 1]`, that best map `source` to `target`: `[any, 3, values]`.

    Zeros of `source` are left out, since padding is not normalised.
    """
    x, y, weight = source.double(), target.double(), (source != 0).double()

    def mean(values: Tensor) -> Tensor:
        return ((values * weight).sum((0, 2)) / weight.sum((0, 2)).clamp(min=1))[:, None]

    centred = x - mean(x)
    gain = (mean(centred * y) / mean(centred.square())).nan_to_num(0.0, 0.0, 0.0)
    return gain.float(), (mean(y) - gain * mean(x)).float()
