"""Step 1: the rotation that should have been applied, in float64, under any context scaling."""

import math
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


class _PairChannels(NamedTuple):
    """Where the two members of the pairs lie in a head."""

    real: slice
    imaginary: slice


@dataclass(frozen=True)
class Rotation:
    """A RoPE, in which pair `i` of row `n` turns by `positions[n, axes[i]] * frequencies[i]`."""

    positions: Tensor  # [N, 1 to 3]
    frequencies: Tensor  # [pairs]
    axes: Tensor  # [pairs]
    interleaved: bool
    grids: Sequence[Grid] = ()
    seq_lens: Sequence[int] = ()  # Whole sequences, within which a constant shift is harmless.
    phase: Tensor | None = None  # [N, pairs]
    rounded: RoundedParts | None = None
    gain: float = 1.0  # Of the rotated channels: a scaling's attention factor.

    def angles(self) -> Tensor:
        """The angle of each pair in each row, `[N, pairs]`."""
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
        turn = self.gain * (1j * self.angles()).exp()
        turned = self.pairs(x) * turn[:, None]
        channels = self._channels()
        result = x.clone()
        result[..., channels.real] = turned.real
        result[..., channels.imaginary] = turned.imag
        return result

    def _channels(self) -> _PairChannels:
        count = len(self.frequencies)
        if self.interleaved:
            return _PairChannels(slice(0, 2 * count, 2), slice(1, 2 * count, 2))
        return _PairChannels(slice(0, count), slice(count, 2 * count))


class ScalingParameters(NamedTuple):
    """The numbers that a diagnosis can fit. Each is a scalar, or `[G, 1]` for G guesses at once."""

    theta: Tensor
    factor: Tensor
    original_length: Tensor

    @classmethod
    def of(cls, spec: RopeSpec) -> "ScalingParameters":
        values = (spec.theta, spec.factor, spec.original_length)
        return cls(*torch.tensor(values, dtype=torch.float64))


def rotation_of(spec: RopeSpec, num_rows: int, head_size: int) -> Rotation:
    """Validate `spec` against the tensors' shapes, and build the rotation that it asks for."""
    if (spec.positions is None) == (spec.grids is None):
        raise InputError("give either positions (1D RoPE) or grids (2D RoPE)")
    width = _width(spec, head_size)
    if spec.grids is not None:
        num_patches = sum(rows * columns for rows, columns in spec.grids)
        if num_patches != num_rows or width % 4:
            raise InputError(
                f"grids must cover the {num_rows} patches, and 4 must divide the head size"
            )
    frequencies = frequencies_of(spec, width, ScalingParameters.of(spec))
    if not frequencies.isfinite().all():
        raise InputError("theta, inv_freq or the scaling gives frequencies that are not finite")
    if spec.grids is not None:
        return _for_images(spec.grids, frequencies, spec.interleaved)
    return _for_positions(spec, frequencies, num_rows)


def frequencies_of(spec: RopeSpec, width: int, parameters: ScalingParameters) -> Tensor:
    """Each pair's frequency, `[..., pairs]`, in the order of the channels.

    In 2D RoPE an image's rows take every other frequency, and its columns the rest.
    """
    frequencies = _scaled_frequencies(spec, width, parameters)
    if spec.grids is None:
        return frequencies
    return torch.cat([frequencies[..., 0::2], frequencies[..., 1::2]], dim=-1)


def mrope_axes(sections: Sequence[int], is_interleaved: bool) -> Tensor:
    """The axis that each pair follows, `[pairs]`."""
    sizes = torch.tensor(sections)
    if not is_interleaved:
        return torch.repeat_interleave(sizes)
    # The axes take turns, and time takes over from one whose section is used up.
    pairs = torch.arange(sum(sections))
    axes = pairs % len(sizes)
    return axes.where(pairs // len(sizes) < sizes[axes], 0)


def patch_coordinates(counts: Sequence[int], widths: Sequence[int]) -> Tensor:
    """The (row, column) of every patch, `[N, 2]`, if each image is laid out at the given width."""
    index = torch.cat([torch.arange(count) for count in counts])
    width = torch.tensor(widths).repeat_interleave(torch.tensor(counts))
    return torch.stack([index // width, index % width], dim=1).double()


def _width(spec: RopeSpec, head_size: int) -> int:
    width = spec.rotary_dim or head_size
    if spec.inv_freq is not None:
        width = 2 * len(spec.inv_freq)
    if width % 2:
        raise InputError(f"RoPE needs an even number of channels, not {width}")
    if not 0 < width <= head_size:
        raise InputError(f"{width // 2} frequencies do not fit a head size of {head_size}")
    return width


def _for_images(grids: Sequence[Grid], frequencies: Tensor, interleaved: bool) -> Rotation:
    counts = [rows * columns for rows, columns in grids]
    widths = [columns for _, columns in grids]
    return Rotation(
        positions=patch_coordinates(counts, widths),
        frequencies=frequencies,
        axes=torch.arange(2).repeat_interleave(len(frequencies) // 2),
        interleaved=interleaved,
        grids=grids,
        seq_lens=counts,
    )


def _for_positions(spec: RopeSpec, frequencies: Tensor, num_rows: int) -> Rotation:
    positions = spec.coordinates
    if len(positions) != num_rows:
        raise InputError(f"positions must be given for {num_rows} rows, not {len(positions)}")
    # A part of a sequence has to agree with keys that were rotated earlier.
    from_zero = torch.arange(num_rows).double()[:, None]
    is_whole_sequence = num_rows > 1 and torch.equal(positions, from_zero)
    return Rotation(
        positions=positions,
        frequencies=frequencies,
        axes=_axes(spec, positions, len(frequencies)),
        interleaved=spec.interleaved,
        seq_lens=[num_rows] if is_whole_sequence else [],
        gain=_attention_factor(spec),
    )


def _axes(spec: RopeSpec, positions: Tensor, num_pairs: int) -> Tensor:
    if positions.shape[1] == 1:  # Under M-RoPE this is text, whose three positions are the same.
        return torch.zeros(num_pairs, dtype=torch.long)
    sections = spec.mrope_section
    if sections is None:
        raise InputError("positions of shape [3, N] need a config with an mrope_section")
    if sum(sections) != num_pairs:
        raise InputError(f"mrope_section {list(sections)} must add up to the {num_pairs} pairs")
    return mrope_axes(sections, spec.mrope_interleaved)


def _scaled_frequencies(spec: RopeSpec, width: int, parameters: ScalingParameters) -> Tensor:
    """Radians per position, `[..., pairs]`, for `width` rotated channels."""
    plain = _plain(spec, width, parameters.theta)
    match spec.scaling:
        case "linear":
            return plain / parameters.factor
        case "dynamic":
            excess = (spec.length / parameters.original_length - 1).clamp(min=0)
            # A larger theta: the slowest pair is slowed down in full, and the fastest not at all.
            share = torch.linspace(0, 1, width // 2, dtype=torch.float64)
            return plain / (1 + parameters.factor * excess) ** share
        case "llama3":
            turns = parameters.original_length * plain / math.tau
            kept = (turns - spec.slow_turns) / (spec.fast_turns - spec.slow_turns)
            return _blend(plain, parameters.factor, slowed=1 - kept)
        case "yarn":
            return _blend(plain, parameters.factor, slowed=_yarn_ramp(spec, width, parameters))
        case "longrope":
            return plain / _longrope_factors(spec, width)
    return plain


def _attention_factor(spec: RopeSpec) -> float:
    if spec.uses_long_factors and spec.long_attention_factor is not None:
        return spec.long_attention_factor
    return spec.attention_factor


def _plain(spec: RopeSpec, width: int, theta: Tensor) -> Tensor:
    if spec.inv_freq is not None:
        return torch.tensor(spec.inv_freq, dtype=torch.float64)
    return theta ** -(torch.arange(0, width, 2).double() / width)


def _blend(plain: Tensor, factor: Tensor, slowed: Tensor) -> Tensor:
    share = slowed.clamp(0, 1)
    return plain * (1 - share + share / factor)


def _yarn_ramp(spec: RopeSpec, width: int, parameters: ScalingParameters) -> Tensor:
    """The share by which YaRN slows each pair, before clamping: linear in the pair's index."""

    def pair_that_makes(turns: float) -> Tensor:
        return (
            width
            / 2
            * (parameters.original_length / (math.tau * turns)).log()
            / parameters.theta.log()
        )

    first = pair_that_makes(spec.fast_turns)
    last = pair_that_makes(spec.slow_turns)
    if spec.truncate:
        first = first.floor()
        last = last.ceil()
    first = first.clamp(min=0)
    span = last.clamp(max=width - 1) - first
    return (torch.arange(width // 2) - first) / span.where(span != 0, 1e-3)


def _longrope_factors(spec: RopeSpec, width: int) -> Tensor:
    name = "long_factor" if spec.uses_long_factors else "short_factor"
    factors = getattr(spec, name)
    if len(factors) != width // 2:
        raise InputError(f"{name} has {len(factors)} entries, for {width // 2} pairs of channels")
    return torch.tensor(factors, dtype=torch.float64)
