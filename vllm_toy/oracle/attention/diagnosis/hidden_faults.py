"""Finds small faults that hide in a coarse kernel's noise, by emulating that noise."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import Comparison, distance
from vllm_toy.oracle.attention.diagnosis import faults
from vllm_toy.oracle.attention.diagnosis.causes import Explanation
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.exact.blocks import Block, Softmax, blocks
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.rounding import emulation

_ROWS = 8
# Past this error in a logit, rounding alone can all but remove a key.
_MAX_LOGIT_ERROR = 0.25
_MATCHING_SHARE = 0.9


def _softmax(block: Block, probe: Comparison, shortcut: str | None) -> Softmax:
    precision = probe.arithmetic.precision.result
    return block.softmax(
        None if shortcut is None else emulation.rounded_logits(block, precision, shortcut)
    )


def _emulated_error(probe: Comparison, shortcut: str | None) -> Tensor:
    (output,) = probe.collect(lambda block: [_softmax(block, probe, shortcut).output])
    return distance(probe.output, output).where(probe.checkable, 0)


def _skipped_key(probe: Comparison, shortcut: str | None, excess: Tensor) -> Fault | None:
    """Fit the one key whose absence best explains the cell with the largest `excess`."""
    head, row = divmod(int(excess.argmax()), excess.shape[1])
    (batch, heads, rows), problem = probe.cells, probe.problem
    block = next(blocks(problem, Cells(batch, heads[head : head + 1], rows[row : row + 1])))
    softmax = _softmax(block, probe, shortcut)
    weights = softmax.weights[0, 0, :, None]
    without = (softmax.output[0] - weights * block.value[0]) / (1 - weights)
    if block.num_visible.max() < 2:
        return None
    key = int(block.keys[int(distance(without, probe.output[head, row]).argmin())])

    def mask(cells: Cells, keys: Tensor) -> Tensor:
        kept = (keys != key).to(problem.query.device).expand(1, len(cells.rows), -1)
        if (given := visibility.mask_of(problem, cells, keys)) is None:
            return kept
        return given & kept if given.dtype == torch.bool else given.where(kept, -torch.inf)

    return Fault(
        "unexplained", f"key {key} is skipped", dataclasses.replace(problem, attn_mask=mask)
    )


def _explains(
    fault: Fault, probe: Comparison, shortcut: str | None, error: Tensor, trusted: Tensor
) -> bool:
    faulty = dataclasses.replace(probe, problem=fault.problem)
    left, budget = _emulated_error(faulty, shortcut), probe.tight
    fits = (left <= budget) & faulty.checkable
    # The fault itself must be visible, or it would only stand in for another way of rounding.
    visible = distance(faulty.expected, probe.expected) > 1.5 * budget
    explained = trusted & fits & visible & (error > 1.5 * budget) & (left < error / 3)
    matching = (fits | (error <= budget))[probe.checkable].double().mean()
    return int(explained.sum()) >= fault.min_cells and bool(matching >= _MATCHING_SHARE)


def explain(probe: Comparison, suspects: Sequence[Fault] = ()) -> list[Explanation]:
    """Name a fault that, with one of the usual shortcuts or none, matches within rounding."""
    precision = probe.arithmetic.precision.result
    trusted = probe.checkable & (precision.roundoff * probe.log_sum.abs() < _MAX_LOGIT_ERROR)
    if probe.arithmetic.rounds_inputs or not probe.output.isfinite().all():
        return []
    errors = {
        shortcut: _emulated_error(probe, shortcut) for shortcut in (None, *emulation.SHORTCUTS)
    }
    excesses = {
        shortcut: (error / probe.tight).where(trusted, 0) for shortcut, error in errors.items()
    }
    if any(excess.max() <= 1.5 for excess in excesses.values()):
        return []
    for shortcut, excess in excesses.items():
        places = excess.amax(dim=0).topk(min(_ROWS, excess.shape[1])).indices.sort().values
        cells = probe.cells._replace(rows=probe.cells.rows[places.cpu()])
        few = dataclasses.replace(probe, cells=cells, output=probe.output[:, places])
        skipped = _skipped_key(few, shortcut, excess[:, places])
        for fault in (
            *suspects,
            *faults.candidates(probe.problem, cells.batch),
            *filter(None, [skipped]),
        ):
            if _explains(fault, few, shortcut, errors[shortcut][:, places], trusted[:, places]):
                also = (
                    ""
                    if shortcut is None
                    else f", and {emulation.SHORTCUTS[shortcut].format(dtype=precision.name)}"
                )
                return [
                    Explanation(
                        fault.cause,
                        f"The worst rows match within rounding if {fault.condition}{also}.",
                    )
                ]
    return []
