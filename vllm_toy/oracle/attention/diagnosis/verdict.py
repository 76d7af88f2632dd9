"""Decides between precision loss and a bug, for a scan with rows outside the tight budget."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.scan import Scan, first_beyond_coarse, probe_around
from vllm_toy.oracle.attention.diagnosis.outliers import KernelContext, first_outlier
from vllm_toy.oracle.attention.diagnosis.search import search_faults
from vllm_toy.oracle.attention.diagnosis.shortcuts import explain_under_shortcut, match_shortcut
from vllm_toy.oracle.attention.exact import chunks
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.causes import Fault
from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Diagnosis, Explanation, Location, Verdict
from vllm_toy.oracle.precision import FLOAT16

_OUTLIER = Explanation(
    "unexplained", "Other rows that coarse rounding would hurt as much are far more accurate."
)


def diagnose(
    scan: Scan, extra_faults: Sequence[Fault[Problem]], kernel: KernelContext
) -> Diagnosis:
    """Diagnose a scan that failed the tight budget. `extra_faults` join the known candidates."""
    focus = first_beyond_coarse(scan)
    if focus is None:
        return _diagnose_inside_coarse_budget(scan, extra_faults, kernel)
    probe = probe_around(scan, focus)
    proven = probe.beyond_coarse | _only(focus, probe)
    found = _explain_bug(probe, proven, extra_faults)
    return Diagnosis(Verdict.BUG, found or [NO_KNOWN_FAULT])


def _diagnose_inside_coarse_budget(
    scan: Scan, extra_faults: Sequence[Fault[Problem]], kernel: KernelContext
) -> Diagnosis:
    """Report precision loss, unless a fault matches or a row is an outlier among its peers."""
    probe = probe_around(scan, scan.worst)
    shortcut = match_shortcut(probe)
    found = []
    if not shortcut.is_exact:
        nothing_proven = torch.zeros_like(probe.checkable)
        found = search_faults(probe, nothing_proven, extra_faults)
    if not found:
        found = explain_under_shortcut(probe, extra_faults)
    if found:
        return Diagnosis(Verdict.BUG, found)

    outlier = None if shortcut.is_exact else first_outlier(scan, kernel)
    if outlier is None:
        return Diagnosis(Verdict.PRECISION_LOSS, [shortcut.explanation])
    probe = probe_around(scan, outlier)
    found = _explain_bug(probe, _only(outlier, probe), extra_faults)
    return Diagnosis(Verdict.BUG, found or [_OUTLIER])


def _only(focus: Location, probe: CellComparison) -> Tensor:
    """Mark, in `[h, r]`, the cell around which `probe` was taken."""
    marks = torch.zeros_like(probe.checkable)
    marks[0, probe.cells.rows == focus.row] = True
    return marks


def _explain_bug(
    probe: CellComparison, proven: Tensor, extra_faults: Sequence[Fault[Problem]]
) -> list[Explanation]:
    found = search_faults(probe, proven, extra_faults)
    if not found:
        found = explain_under_shortcut(probe, extra_faults)
    if probe.error.isinf().any():
        found.append(_non_finite(probe))
    return found


def _non_finite(probe: CellComparison) -> Explanation:
    products = (chunk.query @ chunk.key.mT for chunk in chunks(probe.problem, probe.cells))
    largest = max(float(part.abs().max()) for part in products)
    evidence = "The output holds NaN or infinity in rows whose inputs are finite."
    if probe.precision == FLOAT16 and largest > torch.finfo(torch.float16).max:
        evidence += (
            f" Q times K reaches {largest:.3g} before scaling, past the largest float16: "
            "scale first, or multiply in float32."
        )
    return Explanation("non_finite", evidence + _non_finite_past_the_end(probe.problem))


def _non_finite_past_the_end(problem: Problem) -> str:
    """A sentence to add if the rest of a paged sequence's last block holds NaN or infinity."""
    storage = problem.storage
    if storage is None or storage.block_table is None:
        return ""
    length = problem.num_keys
    unused = storage.slots_of(storage.sequence, length + -length % storage.block_size)[length:]
    if all(x.float().isfinite().all() for x in storage.stored(unused)):
        return ""
    return (
        f" So does block {int(unused[0]) // storage.block_size} past the length of {length}: "
        "a kernel must not read there, even with a weight of zero."
    )
