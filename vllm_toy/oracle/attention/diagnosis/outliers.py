"""Finds a row that is far worse than others which coarse rounding would hurt as much.

A kernel does the same arithmetic on every row, so coarseness cannot single one out.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis.probes import probe_around
from vllm_toy.oracle.attention.rounding.split_keys import error_after_merge
from vllm_toy.oracle.finding import Location

_MAX_SUSPECTS = 32
_MIN_PEERS = 16
# Ten medians of a normal error's size are 6.7 standard deviations.
_PEER_MARGIN = 10
_BUDGET_MARGIN = 1.25


def first_outlier(scan: Scan) -> Location | None:
    worst = scan.worst
    offending_share = (scan.ratio[worst.batch] > 1).double().mean()
    if offending_share > 0.5:
        return None
    probe = probe_around(scan, worst, num_rows=256, max_logits=2**22)
    outliers = _outliers(probe).nonzero().tolist()
    if not outliers:
        return None
    head, row = outliers[0]
    return Location(worst.batch, int(probe.cells.heads[head]), int(probe.cells.rows[row]))


def _outliers(probe: Comparison) -> Tensor:
    """Cells, `[h, r]`, whose error dwarfs that of their peers."""
    exposure = probe.exposure
    size = vector_norm(probe.expected, dim=-1)
    kinds = [exposure.logits, exposure.operands, exposure.totals, exposure.log_gain * size]
    exposures = torch.stack(kinds, dim=-1) / probe.tight[..., None]
    ratio = probe.error / probe.tight
    # Elsewhere the formulas are upper bounds, not estimates, and rows cannot be compared.
    comparable = probe.checkable & (probe.num_visible > 1) & (exposure.through_logits < size / 2)

    outliers = torch.zeros_like(comparable)
    num_suspects = min(_MAX_SUSPECTS, ratio.numel())
    suspects = (ratio * comparable).flatten().topk(num_suspects).indices
    for index in suspects.tolist():
        cell = divmod(index, len(probe.cells.rows))
        as_exposed = (exposures >= 0.8 * exposures[cell]).all(dim=-1)
        peers = ratio[comparable & as_exposed]
        if comparable[cell] and len(peers) > _MIN_PEERS:
            limit = max(_BUDGET_MARGIN, _PEER_MARGIN * float(peers.median()))
            is_far = ratio[cell] > limit
            outliers[cell] = is_far and _error_after_merge(probe, *cell) > limit * probe.tight[cell]
    if outliers.any():  # Errors that add up can single a row out after all.
        outliers &= probe.emulated_coarse_error < probe.coarse
        outliers &= probe.error > _BUDGET_MARGIN * probe.tight_with_emulation
    return outliers


def _error_after_merge(probe: Comparison, head: int, row: int) -> float:
    """A kernel that splits the keys does single out the rows whose weight lies across a cut."""
    block = probe.block_at(head, row)
    return error_after_merge(block, probe.output[head, row], probe.precision.result.roundoff)
