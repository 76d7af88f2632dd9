"""Step 1: the rotation that should have been applied, in float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.precision import Precision
from vllm_toy.oracle.rope.spec import Grid, RopeSpec


class RoundedParts(NamedTuple):
    """What a kernel rounds on the way to its angles, and to which format."""

    precision: Precision
    positions: bool = False
    frequencies: bool = False
    angles: bool = False


class _Channels(NamedTuple):
    """Where the two members of the pairs lie in a head."""

    real: slice
    imaginary: slice


@dataclass(frozen=True)
class Rotation:
    """Pair `i` of row `n` turns by `positions[n, axes[i]] * frequencies[i]`."""

    positions: Tensor  # [N, 1 or 2]
    frequencies: Tensor  # [pairs]
    axes: Tensor  # [pairs]
    interleaved: bool
    grids: Sequence[Grid] = ()
    seq_lens: Sequence[int] = ()  # Whole sequences, within which a constant shift is harmless.
    phase: Tensor | None = None  # [N, pairs]
    rounded: RoundedParts | None = None

    def angles(self) -> Tensor:
        """`[N, pairs]`."""
        rounded = self.rounded
        positions = self.positions
        frequencies = self.frequencies
        if rounded and rounded.positions:
            positions = rounded.precision.round(positions)
        if rounded and rounded.frequencies:
            frequencies = rounded.precision.round(frequencies)
        angles = positions[:, self.axes] * frequencies
        if rounded and rounded.angles:
            angles = rounded.precision.round(angles)
        return angles if self.phase is None else angles + self.phase

    def pairs(self, x: Tensor) -> Tensor:
        """The rotated channels of `x`, `[..., N, H, D]`, as complex `[..., N, H, pairs]`."""
        channels = self._channels()
        return torch.complex(x[..., channels.real], x[..., channels.imaginary])

    def apply(self, x: Tensor) -> Tensor:
        """Rotate float64 `[..., N, H, D]`."""
        turn = (1j * self.angles()).exp()
        turned = self.pairs(x) * turn[:, None]
        channels = self._channels()
        result = x.clone()
        result[..., channels.real] = turned.real
        result[..., channels.imaginary] = turned.imag
        return result

    def _channels(self) -> _Channels:
        count = len(self.frequencies)
        if self.interleaved:
            return _Channels(slice(0, 2 * count, 2), slice(1, 2 * count, 2))
        return _Channels(slice(0, count), slice(count, 2 * count))


def rotation_of(spec: RopeSpec, num_rows: int, head_size: int) -> Rotation:
    """Hold `spec` against the tensors' shapes, and return what it asks for."""
    if (spec.positions is None) == (spec.grids is None):
        raise InputError("give either positions (1D RoPE) or grids (2D RoPE)")
    frequencies = _frequencies(spec, head_size)
    if spec.grids is not None:
        num_patches = sum(rows * columns for rows, columns in spec.grids)
        if num_patches != num_rows or len(frequencies) % 2:
            raise InputError(
                f"grids must cover the {num_rows} patches, and 4 must divide the head size"
            )
        return _for_images(spec.grids, frequencies, spec.interleaved)
    positions = torch.tensor(spec.positions, dtype=torch.float64)
    if len(positions) != num_rows:
        raise InputError(f"positions must be [{num_rows}], not {list(positions.shape)}")
    return _for_positions(positions, frequencies, spec.interleaved)


def patch_coordinates(counts: Sequence[int], widths: Sequence[int]) -> Tensor:
    """The (row, column) of every patch, `[N, 2]`, if each image is laid out at the given width."""
    index = torch.cat([torch.arange(count) for count in counts])
    width = torch.tensor(widths).repeat_interleave(torch.tensor(counts))
    return torch.stack([index // width, index % width], dim=1).double()


def _frequencies(spec: RopeSpec, head_size: int) -> Tensor:
    if spec.inv_freq is not None:
        frequencies = torch.tensor(spec.inv_freq, dtype=torch.float64)
    else:
        width = spec.rotary_dim or head_size
        if width % 2:
            raise InputError(f"RoPE needs an even number of channels, not {width}")
        frequencies = spec.theta ** -(torch.arange(0, width, 2).double() / width)
    if not 0 < 2 * len(frequencies) <= head_size:
        raise InputError(f"{len(frequencies)} frequencies do not fit a head size of {head_size}")
    return frequencies


def _for_images(grids: Sequence[Grid], frequencies: Tensor, interleaved: bool) -> Rotation:
    counts = [rows * columns for rows, columns in grids]
    widths = [columns for _, columns in grids]
    return Rotation(
        positions=patch_coordinates(counts, widths),
        frequencies=torch.cat([frequencies[0::2], frequencies[1::2]]),
        axes=torch.arange(2).repeat_interleave(len(frequencies) // 2),
        interleaved=interleaved,
        grids=grids,
        seq_lens=counts,
    )


def _for_positions(positions: Tensor, frequencies: Tensor, interleaved: bool) -> Rotation:
    # A part of a sequence has to agree with keys that were rotated earlier.
    from_zero = torch.arange(len(positions)).double()
    is_whole_sequence = len(positions) > 1 and torch.equal(positions, from_zero)
    return Rotation(
        positions=positions[:, None],
        frequencies=frequencies,
        axes=torch.zeros(len(frequencies), dtype=torch.long),
        interleaved=interleaved,
        seq_lens=[len(positions)] if is_whole_sequence else [],
    )
