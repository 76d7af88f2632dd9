"""The rotations that a kernel may have applied instead of the right one. Step 4 tries them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.rope.exact import Rotation, patch_coordinates

_MAX_WIDTHS = 8


class Fault(NamedTuple):
    cause: str
    condition: str  # Completes "Cause: ...".
    rotation: Rotation


def candidates(rotation: Rotation) -> Iterator[Fault]:
    still = replace(rotation, frequencies=torch.zeros_like(rotation.frequencies))
    yield Fault("rope_missing", "nothing is rotated, as with a zeroed frequency table", still)

    if rotation.interleaved:
        condition = "halves are paired, not adjacent channels"
    else:
        condition = "adjacent channels are paired, not halves"
    yield Fault("rope_pairing", condition, replace(rotation, interleaved=not rotation.interleaved))

    if rotation.grids:
        yield from _axis_faults(rotation)
        yield from _width_faults(rotation)

    backwards = replace(rotation, frequencies=-rotation.frequencies)
    yield Fault("unexplained", "the rotation runs the other way", backwards)

    if rotation.positions.shape[1] == 1:
        start = int(rotation.positions[0])
        for shift in (-start, -1, 1):
            shifted = replace(rotation, positions=rotation.positions + shift)
            yield Fault("unexplained", f"positions are off by {shift:+d}", shifted)


def _misplaced(condition: str, rotation: Rotation, positions: Tensor) -> Fault:
    return Fault("rope_grid", condition, replace(rotation, positions=positions))


def _axis_faults(rotation: Rotation) -> Iterator[Fault]:
    """Mix-ups of rows and columns."""
    heights = [rows for rows, _ in rotation.grids]
    transposed = patch_coordinates(rotation.seq_lens, widths=heights)
    yield _misplaced("each grid is read as columns x rows", rotation, transposed)
    yield _misplaced("rows and columns are swapped", rotation, rotation.positions.flip(1))
    yield _misplaced("patches are numbered column by column", rotation, transposed.flip(1))

    for axis, name in enumerate(("row", "column")):
        positions = rotation.positions[:, [axis, axis]]
        frequencies = rotation.frequencies[rotation.axes == axis].repeat(2)
        same_frequencies = replace(rotation, frequencies=frequencies)
        yield _misplaced(f"the {name} position is used on both axes", rotation, positions)
        yield _misplaced(f"the {name} angles are used twice", same_frequencies, positions)
        yield Fault("rope_grid", f"both axes use the {name} frequencies", same_frequencies)

    rolled = rotation.frequencies.roll(len(rotation.axes) // 2)
    columns_first = replace(rotation, frequencies=rolled, axes=1 - rotation.axes)
    yield Fault("rope_grid", "the column angles come before the row angles", columns_first)


def _width_faults(rotation: Rotation) -> Iterator[Fault]:
    """Images laid out at a width that is not their own."""
    counts = rotation.seq_lens
    widths = list(dict.fromkeys(columns for _, columns in rotation.grids))
    for width in widths[:_MAX_WIDTHS]:
        positions = patch_coordinates(counts, [width] * len(counts))
        yield _misplaced(f"every image is taken to be {width} patches wide", rotation, positions)
        yield _shared_grid(rotation, width)
    first_height, _ = rotation.grids[0]
    if sum(counts) % first_height == 0:
        yield _shared_grid(rotation, sum(counts) // first_height)


def _shared_grid(rotation: Rotation, width: int) -> Fault:
    positions = patch_coordinates([sum(rotation.seq_lens)], [width])
    return _misplaced(f"all images share one grid, {width} patches wide", rotation, positions)
