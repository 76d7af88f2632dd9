"""Finds a cell whose error is too large for coarse rounding, judged by the rest of the call.

A kernel does the same arithmetic on every row and head, so a shortcut shows in all the cells that
it would hurt. The other cells, a cell's peers, therefore bound each shortcut's level: how many
roundings it is worth in this kernel.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.scan import Scan, rows_around
from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.rounding import emulation, sensitivity
from vllm_toy.oracle.attention.rounding.sensitivity import (
    MAX_CUT_SHIFT,
    Sensitivity,
    error_after_merge,
    shifts_by_cut,
)
from vllm_toy.oracle.finding import Location

_MAX_TESTED_CELLS = 8
# The cells that are examined: some rows of a few heads, and further heads up to this many logits.
_ROWS = 64
_MIN_ROWS = 8
_MIN_HEADS = 4
_MAX_LOGITS = 2**20
# A sequence with at most this many rows takes peers from some other sequences too.
_FEW_ROWS = 16
_MAX_SEQUENCES = 7
_MAX_CUT_PEERS = 32
# A bound on how often peers mislead in one call. Each step errs on the safe side, so coarse
# kernels stay far below it.
_CHANCE = 1e-2
# A back end that is coarse by design comes here in most checks, for as long as a server runs.
_CHANCE_BY_DESIGN = 1e-7
_MEDIANS_BY_DESIGN = 10
_BUDGET_MARGIN = 1.1
# No shortcut is worth more roundings than this, whatever the peers leave open.
_MAX_LEVEL = 2

_MAX_PEERS = 48
# Among this many peers, the worst third may share the fault.
_TRIMMED_COUNTS = (6, 12, 24, 48)
# A quantile says less than a mean of as many.
_TRIMMED_WORTH = 0.8


class KernelContext(NamedTuple):
    """What is known of the kernel besides one scan."""

    is_coarse_by_design: bool
    other_sequences: Iterable[Scan]  # Those that it computed in the same packed or paged call.


def first_outlier(scan: Scan, kernel: KernelContext) -> Location | None:
    """Return a cell whose error no shortcut explains at the level that its peers allow."""
    worst = scan.worst
    largest = scan.ratio.max()
    if largest <= _BUDGET_MARGIN:
        return None
    if kernel.is_coarse_by_design and largest <= _MEDIANS_BY_DESIGN * scan.ratio.median():
        return None
    others = []
    if len(scan.rows) <= _FEW_ROWS:
        others = list(islice(_other_entries(scan, kernel.other_sequences), _MAX_SEQUENCES))
    entries = [(scan, worst.batch), *others]
    if torch.cat([s.ratio[batch].flatten() > 1 for s, batch in entries]).double().mean() > 0.5:
        return None

    probes = [_probe(scan, worst, _MAX_LOGITS)]
    for other, batch in others:
        focus = Location(batch, worst.head, int(other.rows[-1]))
        probes.append(_probe(other, focus, _MAX_LOGITS // len(others)))
    chance = _CHANCE_BY_DESIGN if kernel.is_coarse_by_design else _CHANCE
    test = _OutlierTest(probes, chance / scan.num_checked)
    probe = probes[0]
    ratio = (probe.error / probe.tight).nan_to_num(0).flatten()
    for index in ratio.topk(min(_MAX_TESTED_CELLS, len(ratio))).indices.tolist():
        if ratio[index] > _BUDGET_MARGIN and test.is_outlier(index):
            head, row = divmod(index, len(probe.cells.rows))
            return Location(worst.batch, int(probe.cells.heads[head]), int(probe.cells.rows[row]))
    return None


def _other_entries(scan: Scan, other_sequences: Iterable[Scan]) -> Iterator[tuple[Scan, int]]:
    own = scan.worst.batch
    yield from ((scan, batch) for batch in range(scan.problem.batch_size) if batch != own)
    yield from ((other, 0) for other in other_sequences)


def _probe(scan: Scan, focus: Location, max_logits: int) -> CellComparison:
    """Pick cells around `focus`. Heads are evenly spaced, since the worst may all share a fault."""
    problem = scan.problem
    num_cells = max_logits // problem.num_keys
    num_rows = min(_ROWS, len(scan.rows), max(_MIN_ROWS, num_cells // _MIN_HEADS))
    count = min(problem.num_heads, max(_MIN_HEADS, num_cells // num_rows))
    heads = (focus.head + torch.arange(count) * problem.num_heads // count) % problem.num_heads
    return scan.compare(Cells(focus.batch, heads, rows_around(scan, focus, num_rows)))


class _CellErrors(NamedTuple):
    """The errors of the `n` cells of all probes, starting with the first probe's."""

    sequence: Tensor  # [n]: the probe's place
    head: Tensor
    row: Tensor
    tight: Tensor
    is_usable: Tensor
    error: Tensor  # [n, 2]: along the exact output, and across it
    likeness: Tensor  # [n, 2]: cells with the same number may round alike, and count once

    @classmethod
    def of(cls, probe: CellComparison, sequence: int) -> "_CellErrors":
        heads, rows = torch.meshgrid(probe.cells.heads, probe.cells.rows, indexing="ij")
        error = sensitivity.along_and_across(probe.output - probe.expected, probe.expected)
        magnitudes = [probe.log_sum.abs(), vector_norm(probe.expected, dim=-1)]
        steps = torch.stack(magnitudes, dim=-1).log() / probe.precision.result.roundoff
        fields = (
            torch.full_like(heads, sequence),
            heads,
            rows,
            probe.tight,
            probe.checkable & (probe.num_visible > 1) & (probe.error > 0),
            vector_norm(error, dim=-1),
            (steps * steps.new_tensor([4, 1])).round(),
        )
        return cls(*(field.flatten(0, 1).cpu() for field in fields))


class _OutlierTest:
    """Tests cells of the first probe against their peers in all probes."""

    def __init__(self, probes: list[CellComparison], chance: float) -> None:
        self._probes = probes
        self._chance = chance
        each = [_CellErrors.of(probe, place) for place, probe in enumerate(probes)]
        self._cells = _CellErrors(*(torch.cat(field) for field in zip(*each, strict=True)))

    def is_outlier(self, cell: int) -> bool:
        """Whether some group of peers shows that rounding cannot explain this cell.

        A fault may strike a whole head, KV head or row, so the cell's own is left out in turn.
        """
        cells = self._cells
        in_other_heads = cells.head != cells.head[cell]
        in_other_rows = (cells.row != cells.row[cell]) | (cells.sequence > 0)
        kv_head = self._probes[0].problem.kv_heads.cpu()[cells.head]
        groups = [in_other_heads | in_other_rows]
        for group in (in_other_heads, kv_head != kv_head[cell], in_other_rows):
            if group.any() and not any(group.equal(other) for other in groups):
                groups.append(group)
        return any(self._exceeds_peers(cell, group & cells.is_usable) for group in groups)

    def _exceeds_peers(self, cell: int, group: Tensor) -> bool:
        """Whether the cell errs more than the peers in `group` allow. Cheap bounds come first."""
        cells = self._cells
        probe = self._probes[0]
        error = cells.error[cell]
        allowed = self._allowance(self._by_formula, cell, group).clamp(min=cells.tight[cell])
        if not (error > allowed).any():
            return False
        # Alike logits round alike, which the formulas do not know.
        allowed = allowed.maximum(self._allowance(self._by_emulation, cell, group))
        place = divmod(cell, len(probe.cells.rows))
        if not probe.error[place] > _BUDGET_MARGIN * probe.tight_with_emulation[place]:
            return False
        is_over = error > allowed
        return bool(is_over.any() and (self._after_merge(cell, group) > allowed)[is_over].any())

    def _allowance(self, of_cells: Sensitivity, cell: int, group: Tensor) -> Tensor:
        """The largest error, `[2]`, that any shortcut can give the cell."""
        cells = self._cells
        levels = []
        for part in range(2):
            chosen = self._distinct(group, part)
            levels.append(
                highest_level(
                    cells.error[chosen, part, None],
                    of_cells.size[chosen, part],
                    of_cells.freedom[chosen, part],
                    cells.tight[chosen],
                    self._chance,
                )
            )
        level = torch.minimum(*levels).clamp(max=_MAX_LEVEL)
        own = Sensitivity(*(field[cell] for field in of_cells))
        sigmas = deviations(self._chance)
        reach = level * (own.size + sigmas * own.aligned)
        return (reach * (level * sigmas * own.logit_error).clamp(max=30).exp()).amax(dim=-1)

    def _distinct(self, group: Tensor, part: int) -> Tensor:
        """The indices of `group`, `[n]`, without cells that may round like an earlier one."""
        indices = group.nonzero().flatten()
        likeness, order = self._cells.likeness[indices, part].sort(stable=True)
        is_first = torch.ones_like(likeness, dtype=torch.bool)
        is_first[1:] = likeness[1:] != likeness[:-1]
        return indices[order[is_first]]

    @cached_property
    def _by_formula(self) -> Sensitivity:
        return _joined([_by_formula(probe) for probe in self._probes])

    @cached_property
    def _by_emulation(self) -> Sensitivity:
        return _joined([_by_emulation(probe) for probe in self._probes])

    def _after_merge(self, cell: int, group: Tensor) -> Tensor:
        """The cell's error, `[2]`, without what a kernel that splits the keys may add.

        Such a kernel hurts only the cells whose weight lies across a cut, so each possible cut is
        bounded by peers of its own, which come from the nearest rows of the sequence.
        """
        cells = self._cells
        chosen = self._distinct(group & (cells.sequence == 0), part=0)
        nearest = (cells.row[chosen] - cells.row[cell]).abs().argsort(stable=True)
        chosen = chosen[nearest[:_MAX_CUT_PEERS]]
        probe = self._probes[0]
        size = torch.zeros(len(chosen), probe.problem.num_keys, dtype=torch.float64)
        seen = torch.zeros_like(size)
        for index, peer in enumerate(chosen.tolist()):
            keys, shifts, error, _ = _at_cuts(probe, peer)
            lengths = vector_norm(shifts, dim=-1)
            size[index, keys] = lengths.cpu()
            seen[index, keys] = (shifts @ error / lengths).abs().cpu()
        level = highest_level(seen, size, torch.ones_like(size), cells.tight[chosen], self._chance)
        limits = (level * deviations(self._chance)).clamp(max=MAX_CUT_SHIFT)
        keys, shifts, error, exact = _at_cuts(probe, cell)
        left = error_after_merge(error, shifts, limits[keys].to(error.device))
        return vector_norm(sensitivity.along_and_across(left, exact), dim=-1).cpu()


def _at_cuts(probe: CellComparison, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One cell's keys `[c]`, its shifts by a cut after each, its error and its exact output."""
    place = divmod(index, len(probe.cells.rows))
    chunk = probe.chunk_at(*place)
    shifts = shifts_by_cut(chunk, probe.precision.result.roundoff)
    exact = probe.expected[place]
    return chunk.keys.cpu(), shifts, probe.output[place] - exact, exact


def _by_formula(probe: CellComparison) -> Sensitivity:
    whole: list[Tensor] = []
    for chunk in chunks(probe.problem, probe.cells):
        found = sensitivity.by_shortcut(chunk, probe.output[chunk.place], probe.precision)
        whole = whole or [probe.problem.empty(probe.cells, *x.shape[2:]) for x in found]
        for target, x in zip(whole, found, strict=True):
            target[chunk.place] = x
    return Sensitivity(*whole)


def _by_emulation(probe: CellComparison) -> Sensitivity:
    outputs = emulation.coarse_outputs(probe.problem, probe.cells, probe.precision)
    exact = probe.expected
    return sensitivity.of_emulated(torch.stack(outputs) - exact, probe.output - exact, exact)


def _joined(each: list[Sensitivity]) -> Sensitivity:
    """Concatenate the probes' sensitivities, each `[h, r, 2, K]`, to `[n, 2, K]`."""
    fields = zip(*each, strict=True)
    return Sensitivity(*(torch.cat([x.flatten(0, 1).cpu() for x in field]) for field in fields))


def deviations(chance: float) -> float:
    """The standard deviations that a normal error exceeds with less than this chance."""
    return math.sqrt(-2 * math.log(chance))


def highest_level(
    error: Tensor, size: Tensor, freedom: Tensor, tight: Tensor, chance: float
) -> Tensor:
    """The highest level, `[K]`, of each of K shortcuts that `n` peers leave possible.

    A peer's error over its sensitivity estimates the level. Other roundings only add to that, so
    the estimate is too high except by chance, and the fewer the peers, the wider the bound.

    `size` and `freedom` are their `[n, K]` sensitivities, `error` is `[n, K or 1]`, and `tight`,
    `[n]`, their budgets. The result is infinite where no peer is sensitive.
    """
    if not len(size):
        return size.new_full(size.shape[1:], torch.inf)
    # Chosen by sensitivity: choosing by error would pick a coarse kernel's lucky cells.
    best = (size / tight[:, None]).topk(min(_MAX_PEERS, len(size)), dim=0).indices
    levels = (error / size).nan_to_num(torch.inf, torch.inf).gather(0, best)
    freedom = freedom.gather(0, best)
    total = freedom.cumsum(dim=0)
    means = ((freedom * levels.square()).cumsum(dim=0) / total).sqrt()
    bounds = [(means * _small_sample_factor(total, chance)).amin(dim=0)]
    for count in {min(count, len(best)) for count in _TRIMMED_COUNTS}:
        if count >= _TRIMMED_COUNTS[0]:
            kept = count - count // 3
            worth = _TRIMMED_WORTH * total[count - 1] * kept / count
            bounds.append(
                levels[:count].kthvalue(kept, dim=0).values * _small_sample_factor(worth, chance)
            )
    # An error of exactly zero is a case without rounding, which says nothing.
    stacked = torch.stack(bounds)
    return stacked.where(stacked > 0, torch.inf).amin(dim=0)


def _small_sample_factor(freedom: Tensor, chance: float) -> Tensor:
    """The quantile of Student's t over that of the normal distribution, at the same tail."""
    square = deviations(chance) ** 2
    return (freedom * (square / freedom).expm1() / square).sqrt()
