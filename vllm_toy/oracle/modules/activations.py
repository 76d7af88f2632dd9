"""What the device held inside the model, as the tensors that transformers has there.

An engine may leave three things to the code that follows a module: the sum over ranks, the
addition of the residual, and a table's scale. The next part is judged on the reading that is
chosen, so a wrong choice cannot hide a fault.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.reference.layout import AttentionTensor, Point, parent_of
from vllm_toy.reference.module_map import ModuleMap

# Ranks that differ by more than this many roundings hold different values.
_SAME = 3.0
# Of a row's norm. Shares of a sum differ by more, and copies with a small fault by less.
_UNRELATED = 0.5


class Observed(NamedTuple):
    """What the device held at one point."""

    by_rank: Mapping[int, Tensor]  # Each [rows, width]. The reference goes on from the first.
    is_judged: Tensor  # [rows]. The others are only history, such as a cached prefix.

    @property
    def first(self) -> Tensor:
        return next(iter(self.by_rank.values()))


class Activations:
    """The device's side of a replay: a recording, a live sample or a saved case.

    This base class holds nothing, so the reference meets the device only at the outputs.
    A replay asks for the points in the order of the forward pass.
    """

    def observed(self, point: Point, expected: Tensor) -> Observed | None:
        """Return the device's tensor at `point`, where the reference has `[rows, width]`."""
        return None

    def padded(self, is_real: Tensor | None) -> None:
        """Hear which frames of the reference's audio tower are no padding: `[sounds, frames]`."""

    def judged_outputs(self, positions: Tensor) -> Tensor:
        """Return a mask of the `positions` whose outputs are judged."""
        return torch.ones_like(positions, dtype=torch.bool)

    def of_kernel(
        self, operands: Mapping[AttentionTensor, Tensor]
    ) -> Mapping[AttentionTensor, Tensor] | None:
        """Return the result of this layer's attention kernel, and its operands where known.

        It is asked for only without history. `operands` are the reference's `[n, heads, D]`.
        """
        return None

    def in_place_of(self, point: Point, unknown: Tensor) -> Tensor:
        """Return what to go on from after a part that the reference could not compute."""
        return unknown


class Reading(NamedTuple):
    """The steps that an engine has left to the code after a module."""

    over_ranks: bool
    with_residual: bool
    scale: float


class Held(NamedTuple):
    """An engine's tensors at a module's edge, by rank. Each is `[rows, width]`."""

    hidden: Sequence[Tensor]
    residual: Sequence[Tensor] | None
    # The engine rounds the stream to this. If a later part cancels most of it, that error shows.
    residual_dtype: torch.dtype = torch.float32

    def read(self, reading: Reading) -> list[Tensor]:
        """Return a tensor for each rank, or one if they are summed."""
        by_rank = list(self.hidden)
        if reading.over_ranks:
            by_rank = [torch.stack(by_rank).sum(dim=0)]
        if reading.with_residual and self.residual is not None:
            sums = (x + other for x, other in zip(by_rank, self.residual, strict=False))
            by_rank = [x.to(self.residual_dtype).float() for x in sums]
        return by_rank if reading.scale == 1 else [reading.scale * x for x in by_rank]

    def likeliest(
        self, expected: Tensor, scale: float, is_reduced: Callable[[], bool | None]
    ) -> Reading:
        """Return the reading that comes closest to the reference's `expected`.

        `scale` is the one that transformers applies inside the module.
        `is_reduced` says whether the engine goes on to sum the ranks, if that shows. If it does
        not, an all-reduce is missing, and to sum them here would move the blame to the next part.
        """
        first, *others = self.hidden
        # If all ranks hold the same tensor, the all-reduce has happened, so do not sum them again.
        is_summed = any(not torch.equal(other, first) for other in others) and is_reduced()
        sums = {False} if is_summed is False else {False, True}
        if is_summed and differing_rows(self.hidden, _UNRELATED / _SAME).float().mean() > 0.5:
            sums = {True}  # Even if the sum is so wrong that one share comes closer.
        residuals = {False, self.residual is not None}
        options = itertools.product(sorted(sums), sorted(residuals), sorted({1.0, scale}))
        readings = [Reading(*option) for option in options]
        if len(readings) == 1 or not expected.isfinite().any():
            return readings[-1]

        def errors_of(reading: Reading) -> Tensor:
            """Return each row's error, on the rank that fits best."""
            by_rank = [(x - expected).norm(dim=1) for x in self.read(reading)]
            return min(by_rank, key=lambda errors: float(errors.nanmedian().nan_to_num(torch.inf)))

        errors = torch.stack([errors_of(reading) for reading in readings])
        # Rows whose residual is zero fit two sums alike, and may be most.
        is_telling = errors.amax(dim=0) != errors.amin(dim=0)
        medians = errors.where(is_telling, torch.nan).nanmedian(dim=1).values
        return readings[int(medians.nan_to_num(torch.inf).argmin())]


def differing_rows(by_rank: Sequence[Tensor], rounding: float) -> Tensor:
    """Return a mask of the rows in which some rank differs from the first by more than rounding."""
    first, *others = by_rank
    differs = torch.zeros(len(first), dtype=torch.bool)
    for other in others:
        differs |= (other - first).norm(dim=1) > _SAME * rounding * first.norm(dim=1)
    return differs


class EngineActivations(Activations, abc.ABC):
    """Activations as the taps in an engine saw them, by the engine's paths and by rank."""

    def __init__(self, modules: ModuleMap, rounding: float) -> None:
        """Read by a map that is paired with the engine. `rounding` is that of one op."""
        assert modules.engine is not None
        self.modules = modules
        self._engine = modules.engine
        self._rounding = rounding

    @abc.abstractmethod
    def _read_for_agreement(self, point: Point, path: str, slot: str) -> Sequence[Tensor] | None:
        """Return by rank the engine's rows in this slot, for the tokens that `point` has."""

    def _reading(self, point: Point, held: Held, expected: Tensor) -> Reading:
        part = self.modules.parts.get(point.module)
        is_reduced = functools.partial(self._ranks_agree_after, point)
        return held.likeliest(expected, 1.0 if part is None else part.scale, is_reduced)

    def _ranks_agree_after(self, point: Point) -> bool | None:
        """Whether the ranks hold the same rows at the next place where all need the whole sum.

        That is a norm's output, or another part's input. None if no such place was tapped.
        """
        engine = self._engine
        path = self.modules.engine_paths[point.module]
        called = list(engine.called)
        is_norm_input = path in engine.norms and not point.is_output
        for later in called[called.index(path) + (not is_norm_input) :]:
            is_layer = parent_of(later) in engine.stacks
            if is_layer or (point.is_output and parent_of(later) == path):
                continue
            slot = "output" if later in engine.norms else "input"
            by_rank = self._read_for_agreement(point, later, slot)
            if by_rank is not None:
                return bool(differing_rows(by_rank, self._rounding).float().mean() < 0.5)
        return None
