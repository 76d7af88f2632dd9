"""Exact rotary position embeddings, and the ways in which they go wrong."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.oracle.precision import Precision

Grid = tuple[int, int]


def _coordinates(counts: Sequence[int], widths: Sequence[int]) -> Tensor:
    """The (row, column) of every patch, `[N, 2]`, if each image is laid out at the given width."""
    index = torch.cat([torch.arange(count) for count in counts])
    width = torch.tensor(widths).repeat_interleave(torch.tensor(counts))
    return torch.stack([index // width, index % width], dim=1).double()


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
    rounding: tuple[Precision, str] | None = None  # Which parts are rounded, to what.

    @classmethod
    def for_images(
        cls, grids: Sequence[Grid], frequencies: Tensor, interleaved: bool
    ) -> "Rotation":
        counts = [rows * columns for rows, columns in grids]
        return cls(
            positions=_coordinates(counts, [columns for _, columns in grids]),
            frequencies=torch.cat([frequencies[0::2], frequencies[1::2]]),
            axes=torch.arange(2).repeat_interleave(len(frequencies) // 2),
            interleaved=interleaved,
            grids=grids,
            seq_lens=counts,
        )

    @classmethod
    def for_positions(cls, positions: Tensor, frequencies: Tensor, interleaved: bool) -> "Rotation":
        # A part of a sequence has to agree with keys that were rotated earlier.
        whole = len(positions) > 1 and torch.equal(positions, torch.arange(len(positions)).double())
        axes = torch.zeros(len(frequencies), dtype=torch.long)
        seq_lens = [len(positions)] if whole else []
        return cls(positions[:, None], frequencies, axes, interleaved, seq_lens=seq_lens)

    def _rounded(self, part: str, x: Tensor) -> Tensor:
        return self.rounding[0].round(x) if self.rounding and part in self.rounding[1] else x

    def angles(self) -> Tensor:
        """`[N, pairs]`."""
        positions = self._rounded("positions", self.positions)[:, self.axes]
        angles = self._rounded("angles", positions * self._rounded("frequencies", self.frequencies))
        return angles if self.phase is None else angles + self.phase

    def angle_sizes(self) -> Tensor:
        """How large the kernel's own angles were, `[N, pairs]`, which sets their float32 error."""
        shift = 0 if self.phase is None else max(len(self.positions), 1024)
        return (self.positions.abs()[:, self.axes] + shift) * self.frequencies.abs()

    def _channels(self) -> tuple[slice, slice]:
        count = len(self.frequencies)
        if self.interleaved:
            return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        return slice(0, count), slice(count, 2 * count)

    def pairs(self, x: Tensor) -> Tensor:
        """The rotated channels of `x`, `[..., N, H, D]`, as complex `[..., N, H, pairs]`."""
        first, second = self._channels()
        return torch.complex(x[..., first], x[..., second])

    def apply(self, x: Tensor) -> Tensor:
        turned = self.pairs(x) * (1j * self.angles()).exp()[:, None]
        (first, second), result = self._channels(), x.clone()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result


def _grid_faults(rotation: Rotation) -> Iterator[tuple[str, Rotation]]:
    grids, counts = rotation.grids, rotation.seq_lens

    def at(positions: Tensor) -> Rotation:
        return dataclasses.replace(rotation, positions=positions)

    transposed = _coordinates(counts, [rows for rows, _ in grids])
    yield "each grid is read as columns x rows", at(transposed)
    yield "rows and columns are swapped", at(rotation.positions.flip(1))
    yield "patches are numbered column by column", at(transposed.flip(1))
    for axis, name in enumerate(("row", "column")):
        positions = rotation.positions[:, [axis, axis]]
        yield f"the {name} position is used on both axes", at(positions)
        frequencies = rotation.frequencies[rotation.axes == axis].repeat(2)
        same = dataclasses.replace(rotation, frequencies=frequencies)
        yield f"the {name} angles are used twice", dataclasses.replace(same, positions=positions)
        yield f"both axes use the {name} frequencies", same
    yield (
        "the column angles come before the row angles",
        dataclasses.replace(
            rotation,
            frequencies=rotation.frequencies.roll(len(rotation.axes) // 2),
            axes=1 - rotation.axes,
        ),
    )
    widths = dict.fromkeys(columns for _, columns in grids)
    for width in itertools.islice(widths, 8):
        yield (
            f"every image is taken to be {width} patches wide",
            at(_coordinates(counts, [width] * len(grids))),
        )
        yield (
            f"all images share one grid, {width} patches wide",
            at(_coordinates([sum(counts)], [width])),
        )
    if sum(counts) % grids[0][0] == 0:
        width = sum(counts) // grids[0][0]
        yield (
            f"all images share one grid, {width} patches wide",
            at(_coordinates([sum(counts)], [width])),
        )


def faults(rotation: Rotation) -> Iterator[tuple[str, str, Rotation]]:
    """Each candidate's cause, the words that complete "matches if ...", and its rotation."""
    still = dataclasses.replace(rotation, frequencies=torch.zeros_like(rotation.frequencies))
    yield "rope_missing", "nothing is rotated, as with a zeroed frequency table", still
    styles = ("halves", "adjacent channels")
    used, meant = styles[not rotation.interleaved], styles[rotation.interleaved]
    other_pairing = dataclasses.replace(rotation, interleaved=not rotation.interleaved)
    yield "rope_pairing", f"{used} are paired, not {meant}", other_pairing
    if rotation.grids:
        for condition, other in _grid_faults(rotation):
            yield "rope_grid", condition, other
    backwards = dataclasses.replace(rotation, frequencies=-rotation.frequencies)
    yield "unexplained", "the rotation runs the other way", backwards
    if not rotation.grids:
        start = int(rotation.positions[0])
        for shift in (-start, -1, 1):
            shifted = dataclasses.replace(rotation, positions=rotation.positions + shift)
            yield "unexplained", f"positions are off by {shift:+d}", shifted
