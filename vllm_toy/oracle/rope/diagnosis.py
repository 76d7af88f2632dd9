"""Step 4, only on failure: decides between precision loss and a bug, and names the cause."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.causes import Fault, explanations
from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Diagnosis, Explanation, Verdict
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16
from vllm_toy.oracle.rope.comparison import RopeComparison
from vllm_toy.oracle.rope.exact import Rotation, RoundedParts, patch_coordinates
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.oracle.rope.table_faults import (
    fitted_table_faults,
    listed_table_faults,
    measure_angles,
)

_TRUNCATION = Explanation(
    "rope_low_precision",
    "The error is of the size that truncation gives. Rotate in float32 and round once.",
)
# A wrong table has to divide the squared error by this. Some table always lowers it a little.
_LEAST_IMPROVEMENT = 4.0

_MAX_WIDTHS = 8


def diagnose(comparison: RopeComparison, spec: RopeSpec) -> Diagnosis:
    """Decide between precision loss and a bug. Faults that need no fitting are tried first."""
    measured = measure_angles(comparison)
    bugs = list(_known_bugs(comparison))
    bugs += _decisive(comparison, listed_table_faults(measured, spec))
    rounded = _rounded_angles(comparison)
    if bugs:
        return Diagnosis(Verdict.BUG, explanations(bugs if rounded is None else [*bugs, rounded]))
    if rounded is not None:
        verdict = Verdict.BUG if _merges_positions(rounded.problem) else Verdict.PRECISION_LOSS
        return Diagnosis(verdict, explanations([rounded]))

    for faults in fitted_table_faults(measured, spec):
        found = _decisive(comparison, faults)
        if found:
            return Diagnosis(Verdict.BUG, explanations(found))

    if comparison.is_within_coarse_budget:
        return Diagnosis(Verdict.PRECISION_LOSS, [_TRUNCATION])
    return Diagnosis(Verdict.BUG, [NO_KNOWN_FAULT])


def _matches(comparison: RopeComparison, other: Rotation) -> bool:
    """Whether `other` brings the wrong rows inside their budget."""
    wrong = comparison.ratio > 1
    return bool(comparison.against(other).ratio[wrong].max() <= 1)


def _decisive(
    comparison: RopeComparison, faults: Iterable[Fault[Rotation]]
) -> list[Fault[Rotation]]:
    """The faults that explain every row of the wrong heads, and far better than no fault does."""
    rows = comparison.in_wrong_heads
    error = comparison.error[rows].square().sum()
    found = []
    for fault in faults:
        other = comparison.against(fault.problem)
        is_far_better = _LEAST_IMPROVEMENT * other.error[rows].square().sum() < error
        if is_far_better and other.ratio[rows].max() <= 1:
            found.append(fault)
    return found


def _known_bugs(comparison: RopeComparison) -> Iterator[Fault[Rotation] | Explanation]:
    """The candidates that match, and what the wrong rows show by themselves: zeros or NaN."""
    for fault in candidates(comparison.rotation):
        if _matches(comparison, fault.problem):
            yield fault

    wrong_rows = comparison.after[comparison.ratio > 1]
    if not wrong_rows.any():
        yield Explanation("rope_missing", "The wrong rows are zero, as from a table never filled.")
    if not wrong_rows.isfinite().all():
        evidence = "The output holds NaN or infinity where the input is finite."
        yield Explanation("non_finite", evidence)


def _rounded_angles(comparison: RopeComparison) -> Fault[Rotation] | None:
    """The first way of computing the angles in half precision that matches the output."""
    for precision in (BFLOAT16, FLOAT16):
        everything = RoundedParts(precision, positions=True, frequencies=True, angles=True)
        ways = {
            "positions, frequencies and angles": everything,
            "angles": RoundedParts(precision, angles=True),
            "frequencies": RoundedParts(precision, frequencies=True),
            "positions": RoundedParts(precision, positions=True),
        }
        for words, parts in ways.items():
            rotation = replace(comparison.rotation, rounded=parts)
            if _matches(comparison, rotation):
                condition = f"{words} are rounded to {precision.name}"
                if _merges_positions(rotation):
                    condition += ", which cannot tell neighbouring positions apart"
                condition += ". Compute the angles in float32"
                return Fault("rope_low_precision", condition, rotation)
    return None


def _merges_positions(rotation: Rotation) -> bool:
    """Whether the rotation's rounding gives neighbouring positions one angle, which is a bug."""
    parts = rotation.rounded
    if parts is None or not (parts.positions or parts.angles):
        return False
    return not torch.equal(parts.precision.round(rotation.positions), rotation.positions)


def candidates(rotation: Rotation) -> Iterator[Fault[Rotation]]:
    """Yield the known faults in pairing, direction and positions, which need no fitting."""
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


def _misplaced(condition: str, rotation: Rotation, positions: Tensor) -> Fault[Rotation]:
    return Fault("rope_grid", condition, replace(rotation, positions=positions))


def _axis_faults(rotation: Rotation) -> Iterator[Fault[Rotation]]:
    """Faults that mix up an image's rows and columns."""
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


def _width_faults(rotation: Rotation) -> Iterator[Fault[Rotation]]:
    """Faults that lay images out at a width which is not their own."""
    counts = rotation.seq_lens
    widths = list(dict.fromkeys(columns for _, columns in rotation.grids))
    for width in widths[:_MAX_WIDTHS]:
        positions = patch_coordinates(counts, [width] * len(counts))
        yield _misplaced(f"every image is taken to be {width} patches wide", rotation, positions)
        yield _shared_grid(rotation, width)
    first_height, _ = rotation.grids[0]
    if sum(counts) % first_height == 0:
        yield _shared_grid(rotation, sum(counts) // first_height)


def _shared_grid(rotation: Rotation, width: int) -> Fault[Rotation]:
    positions = patch_coordinates([sum(rotation.seq_lens)], [width])
    return _misplaced(f"all images share one grid, {width} patches wide", rotation, positions)
