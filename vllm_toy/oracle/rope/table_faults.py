"""Faults in a kernel's table of angles: another theta, scaling, shift or M-RoPE axis.

`measure_angles` reads off the angle that the kernel gave each pair, and the faults' values are
fitted to those angles.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.rope.comparison import RopeComparison
from vllm_toy.oracle.rope.exact import (
    Rotation,
    ScalingParameters,
    frequencies_of,
    mrope_axes,
    rotation_of,
)
from vllm_toy.oracle.rope.spec import MROPE_AXES, RopeSpec
from vllm_toy.oracle.wording import spans

# The range in which each of `ScalingParameters` is looked for.
_RANGES = {"theta": (2.0, 1e10), "factor": (1 / 256, 1024.0), "original_length": (8.0, 2.0**24)}
_PARAMETERS_OF_SCALING = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "original_length"),
    "yarn": ("factor", "original_length"),
}
_WORDS = {"theta": "theta", "factor": "the factor", "original_length": "the original length"}
_LARGEST_SHIFT = 2**14

# Truncating the table, the products and their sum shrinks a row by up to three units of roundoff.
_LEAST_GAIN_ERROR = 3.0
_SEARCHED_ROWS = 3
_FIRST_GUESSES = 512
_KEPT_GUESSES = 12
_ZOOM = 8
_ZOOMS = 8


@dataclass(frozen=True)
class MeasuredAngles:
    """The angles and the gain that a kernel applied, as its inputs and outputs show them."""

    rotation: Rotation  # What the kernel should have applied.
    # [N, pairs], complex. The angle is the turn, and the size is how much the pair weighs.
    turns: Tensor
    gain: float  # The kernel's, or the right one if rounding can explain the difference.
    head_size: int

    def with_gain(self, rotation: Rotation) -> Rotation:
        return replace(rotation, gain=self.gain)


def measure_angles(comparison: RopeComparison) -> MeasuredAngles:
    """Measure the kernel's angles and gain in the heads that have a wrong row."""
    rotation = comparison.rotation
    rows = comparison.in_wrong_heads[..., None]
    before = rotation.pairs(comparison.before.where(rows, 0))
    after = rotation.pairs(comparison.after.where(rows, 0).nan_to_num(0, 0, 0))
    turns = (after * before.conj()).sum(dim=(0, 2))
    gain = float(after.norm() / before.norm())
    tolerance = _LEAST_GAIN_ERROR * comparison.precision.result.roundoff
    has_other_gain = abs(gain / rotation.gain - 1) > tolerance
    head_size = comparison.before.shape[-1]
    return MeasuredAngles(rotation, turns, gain if has_other_gain else rotation.gain, head_size)


def listed_table_faults(measured: MeasuredAngles, spec: RopeSpec) -> Iterator[Fault[Rotation]]:
    """Yield the faults that need no search."""
    right = measured.rotation
    if measured.gain != right.gain:
        yield Fault("rope_scaling", _gain_in_words(measured), measured.with_gain(right))
    if spec.scaling is not None:
        unscaled = _rotation(measured, _unscaled(spec))
        yield Fault("rope_scaling", f"the {spec.scaling} scaling is left out", unscaled)
        yield _with_gain(measured, f"the frequencies lack the {spec.scaling} scaling", unscaled)
    if spec.scaling == "longrope":
        yield _other_longrope_factors(measured, spec)
    if spec.scaling == "yarn":
        other = _rotation(measured, replace(spec, truncate=not spec.truncate))
        yield _with_gain(measured, f"YaRN's truncate is {not spec.truncate}", other)
    if right.positions.shape[1] == len(MROPE_AXES):
        yield from _section_faults(right, spec)
    elif spec.positions is not None and spec.inv_freq is None and spec.scaling != "longrope":
        yield from _rotary_dim_faults(measured, spec)


def fitted_table_faults(
    measured: MeasuredAngles, spec: RopeSpec
) -> Iterator[list[Fault[Rotation]]]:
    """Yield groups of fitted faults, from the fewest fitted numbers to the most."""
    right = measured.rotation
    parameters = [] if spec.inv_freq is not None else ["theta"]
    parameters += _PARAMETERS_OF_SCALING.get(spec.scaling or "", ())
    faults = [_wrong_parameter(measured, spec, parameter) for parameter in parameters]
    if spec.scaling not in ("linear", "dynamic"):
        faults.append(_stretched(measured))
    if right.positions.shape[1] == 1:
        # In a single row, a shift cannot be told from a stretch. People stretch by round numbers.
        shifted = _shifted(measured)
        is_stretch = _is_round_ratio(right.positions[-1], shifted.problem.positions[-1])
        faults.insert(len(faults) if is_stretch else 0, shifted)
    yield faults

    if spec.scaling is not None:
        fault = _wrong_parameter(measured, _unscaled(spec), "theta")
        yield [fault._replace(condition=f"the scaling is left out and {fault.condition}")]
    if right.positions.shape[1] == len(MROPE_AXES):
        yield [_wrong_axes(measured)]
    frequencies = fit_frequencies(measured)
    if frequencies is not None:
        yield [_wrong_frequencies(measured, frequencies)]


def _unscaled(spec: RopeSpec) -> RopeSpec:
    return replace(spec, scaling=None, attention_factor=1.0)


def _rotation(measured: MeasuredAngles, spec: RopeSpec) -> Rotation:
    return rotation_of(spec, len(measured.turns), measured.head_size)


def _gain_in_words(measured: MeasuredAngles) -> str:
    right = measured.rotation.gain
    words = f"the rotated channels are multiplied by {measured.gain:.4g}, not {right:.4g}"
    if right == 1:
        return words
    for power, how in ((0, "left out"), (2, "applied twice")):
        if abs(math.log(max(measured.gain, 1e-9), right) - power) < 0.1:
            return f"the attention factor is {how}: {words}"
    return words


def _with_gain(measured: MeasuredAngles, condition: str, rotation: Rotation) -> Fault[Rotation]:
    """A scaling fault with the measured gain, since a wrong scaling often changes that too."""
    if measured.gain != measured.rotation.gain:
        condition += f", and {_gain_in_words(measured)}"
    return Fault("rope_scaling", condition, measured.with_gain(rotation))


def _other_longrope_factors(measured: MeasuredAngles, spec: RopeSpec) -> Fault[Rotation]:
    original = spec.original_length
    if spec.uses_long_factors:
        condition = f"LongRoPE's short factors are used past its original length of {original}"
        return _with_gain(measured, condition, _rotation(measured, replace(spec, seq_len=original)))
    condition = (
        f"LongRoPE's long factors are used within its original length of {original} "
        "(if that is meant, as in vLLM, give the longest sequence as seq_len)"
    )
    return _with_gain(measured, condition, _rotation(measured, replace(spec, seq_len=original + 1)))


def _rotary_dim_faults(measured: MeasuredAngles, spec: RopeSpec) -> Iterator[Fault[Rotation]]:
    right = 2 * len(measured.rotation.frequencies)
    for quarters in (4, 3, 2, 1):
        width = measured.head_size * quarters // 4
        if width not in (0, right) and width % 2 == 0:
            rotation = _rotation(measured, replace(spec, rotary_dim=width))
            yield Fault("rope_scaling", f"{width} channels are rotated, not {right}", rotation)


def _section_faults(right: Rotation, spec: RopeSpec) -> Iterator[Fault[Rotation]]:
    assert spec.mrope_section is not None
    right_layout = "interleaved" if spec.mrope_interleaved else "end to end"
    wrong_layout = "end to end" if spec.mrope_interleaved else "interleaved"
    axes = mrope_axes(spec.mrope_section, not spec.mrope_interleaved)
    condition = f"M-RoPE's sections are {wrong_layout}, not {right_layout}"
    yield Fault("rope_grid", condition, replace(right, axes=axes))

    for axis, name in enumerate(MROPE_AXES):
        axes = torch.full_like(right.axes, axis)
        yield Fault("rope_grid", f"every pair follows the {name}", replace(right, axes=axes))
    for order in list(itertools.permutations(range(len(MROPE_AXES))))[1:]:
        names = ", ".join(MROPE_AXES[axis] for axis in order)
        reordered = replace(right, positions=right.positions[:, order])
        yield Fault("rope_grid", f"the positions come in the order {names}", reordered)
    in_line = right.positions[:1] + torch.arange(len(right.positions))[:, None]
    yield Fault("rope_grid", "all tokens are numbered as text", replace(right, positions=in_line))


def _wrong_axes(measured: MeasuredAngles) -> Fault[Rotation]:
    axes = fit_axes(measured)
    parts = []
    for axis, name in enumerate(MROPE_AXES):
        pairs = (axes == axis).nonzero().flatten().tolist()
        if pairs:
            parts.append(f"pairs {spans(pairs)} follow the {name}")
    return Fault("rope_grid", "; ".join(parts), replace(measured.rotation, axes=axes))


def _wrong_parameter(measured: MeasuredAngles, spec: RopeSpec, parameter: str) -> Fault[Rotation]:
    width = 2 * len(measured.rotation.frequencies)
    parameters = ScalingParameters.of(spec)

    def frequencies_at(logarithm: Tensor) -> Tensor:
        return frequencies_of(spec, width, parameters._replace(**{parameter: logarithm.exp()}))

    low, high = map(math.log, _RANGES[parameter])
    best = fit_number(measured, lambda guess, at: at * frequencies_at(guess), low, high)
    frequencies = frequencies_at(torch.tensor(best, dtype=torch.float64))
    intended = getattr(spec, parameter)
    condition = f"{_WORDS[parameter]} is about {_rounded(math.exp(best))}, not {intended:,.10g}"
    return _with_gain(measured, condition, replace(measured.rotation, frequencies=frequencies))


def _stretched(measured: MeasuredAngles) -> Fault[Rotation]:
    right = measured.rotation
    low, high = map(math.log, _RANGES["factor"])
    best = fit_number(measured, lambda guess, at: at * right.frequencies / guess.exp(), low, high)
    factor = math.exp(best)
    stretched = replace(right, frequencies=right.frequencies / factor)
    return _with_gain(measured, f"positions are divided by about {_rounded(factor)}", stretched)


def _shifted(measured: MeasuredAngles) -> Fault[Rotation]:
    right = measured.rotation
    low = -float(right.positions.max())
    best = fit_number(
        measured, lambda guess, at: (at + guess) * right.frequencies, low, _LARGEST_SHIFT
    )
    shift = round(best)
    shifted = replace(right, positions=right.positions + shift)
    return Fault("unexplained", f"positions are off by {shift:+d}", shifted)


def _is_round_ratio(a: Tensor, b: Tensor) -> bool:
    quarters = 4 * a.maximum(b) / a.minimum(b)
    return bool(quarters == quarters.round())


def _wrong_frequencies(measured: MeasuredAngles, frequencies: Tensor) -> Fault[Rotation]:
    right = measured.rotation
    # Slow pairs hardly turn at low positions, so their frequencies are mostly noise.
    drift = (frequencies - right.frequencies).abs() * right.positions.max()
    pair = int(drift.argmax())
    pairs = (drift >= min(0.05, float(drift[pair]))).nonzero().flatten().tolist()
    condition = (
        f"pairs {spans(pairs)} have other frequencies: that of pair {pair} is about "
        f"{frequencies[pair]:.4g}, not {right.frequencies[pair]:.4g}"
    )
    return _with_gain(measured, condition, replace(right, frequencies=frequencies))


def _rounded(number: float) -> str:
    return f"{float(f'{number:.4g}'):,.12g}"


def fit_number(
    measured: MeasuredAngles, angles_at: Callable[[Tensor, Tensor], Tensor], low: float, high: float
) -> float:
    """The number between `low` and `high` whose angles agree best with the measured turns.

    `angles_at` takes guesses, `[G, 1]`, and positions, `[n, 1, pairs]`, and gives `[n, G, pairs]`.
    Fast pairs wrap around many times, so the search starts with the slow ones and zooms in.
    """
    rotation = measured.rotation
    by_position = rotation.positions.sum(dim=1).argsort(descending=True)
    spread = torch.linspace(0, len(by_position) - 1, _SEARCHED_ROWS).long().unique()
    rows = by_position[spread]
    positions = rotation.positions[rows][:, None, rotation.axes]
    seen = measured.turns[rows, None].angle()
    weights = measured.turns[rows, None].abs()

    guesses = torch.linspace(low, high, _FIRST_GUESSES, dtype=torch.float64)
    step = (high - low) / (_FIRST_GUESSES - 1)
    for _ in range(_ZOOMS):
        angles = angles_at(guesses[:, None], positions)
        # A pair that turns far between two neighbouring guesses says nothing about either.
        change = angles_at(guesses[:, None] + step, positions) - angles
        trust = (-change.square()).exp()
        # Agreement by chance has a mean cosine of 0, and must cost more than saying nothing.
        score = (weights * trust * ((seen - angles).cos() - 0.5)).sum(dim=(0, 2))
        best = guesses[score.nan_to_num(-torch.inf).topk(_KEPT_GUESSES).indices]
        step /= _ZOOM
        offsets = torch.arange(-_ZOOM // 2, _ZOOM // 2 + 1, dtype=torch.float64)
        guesses = (best[:, None] + step * offsets).flatten()
    return float(best[0])


def fit_frequencies(measured: MeasuredAngles) -> Tensor | None:
    """Each pair's own frequency, `[pairs]`. None unless four or more positions form a run."""
    positions = measured.rotation.positions
    is_run = positions.shape[1] == 1 and bool((positions.diff(dim=0) == 1).all())
    if not is_run or len(positions) < 4:
        return None
    frequencies = measured.rotation.frequencies

    def left_over() -> Tensor:
        return measured.turns * (-1j * positions * frequencies).exp()

    # Each step is precise enough that the next, over a longer distance, does not wrap around.
    for distance in (1, len(positions) // 2):
        rest = left_over()
        drift = (rest[distance:] * rest[:-distance].conj()).sum(dim=0)
        frequencies = frequencies + drift.angle() / distance
    rest = left_over()
    weights = rest.abs() * positions
    correction = (weights * rest.angle()).sum(dim=0) / (weights * positions).sum(dim=0)
    return frequencies + correction.nan_to_num(0)


def fit_axes(measured: MeasuredAngles) -> Tensor:
    """The axis of the positions that each pair followed, `[pairs]`."""
    rotation = measured.rotation
    angles = rotation.positions.T[..., None] * rotation.frequencies  # [axes, N, pairs]
    return (measured.turns * (-1j * angles).exp()).real.sum(dim=1).argmax(dim=0)
