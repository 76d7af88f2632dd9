"""Decides between precision loss and a bug, for a scan with rows outside the tight budget."""

from collections.abc import Sequence

import torch

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis import causes
from vllm_toy.oracle.attention.diagnosis import hidden_faults as unmasking
from vllm_toy.oracle.attention.diagnosis import lost_precision as coarseness
from vllm_toy.oracle.attention.diagnosis.causes import Explanation
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.finding import Location, Verdict

# Rows of a probe, and how many logits it may have.
_PROBE = (64, 2**20)
_PEER_PROBE = (256, 2**22)


def _non_finite(probe: Comparison) -> Explanation:
    largest = max(
        float(x.max()) for x in probe.collect(lambda b: [(b.query @ b.key.mT).abs().amax(dim=-1)])
    )
    evidence = "The output holds NaN or infinity in rows whose inputs are finite."
    if probe.arithmetic.precision.name == "float16" and largest > torch.finfo(torch.float16).max:
        evidence += (
            f" Q times K reaches {largest:.3g} before scaling, past the largest float16: "
            "scale first, or multiply in float32."
        )
    return Explanation("non_finite", evidence)


def _isolated(scan: Scan) -> list[Location]:
    if (scan.ratio[scan.worst.batch] > 1).double().mean() > 0.5:
        return []
    probe = scan.probe(scan.worst, *_PEER_PROBE)
    batch, heads, rows = probe.cells
    cells = coarseness.isolated(probe).nonzero().tolist()
    return [Location(batch, int(heads[head]), int(rows[row])) for head, row in cells]


def diagnose(scan: Scan, suspects: Sequence[Fault]) -> tuple[Verdict, list[Explanation]]:
    focus = scan.first_beyond_coarse()
    probe = scan.probe(focus or scan.worst, *_PROBE)
    notes = []
    if focus is not None:
        proven = probe.beyond_coarse.clone()
    else:
        shortcut, exact = coarseness.match_shortcut(probe)
        proven = torch.zeros_like(probe.checkable)
        found = [] if exact else causes.explain(probe, proven, suspects)
        if found := found or unmasking.explain(probe, suspects):
            return Verdict.BUG, found
        if exact or not (outliers := _isolated(scan)):
            return Verdict.PRECISION_LOSS, [shortcut]
        focus = outliers[0]
        probe = scan.probe(focus, *_PROBE)
        proven = torch.zeros_like(probe.checkable)
        evidence = "Other rows that coarse rounding would hurt as much are far more accurate."
        notes.append(Explanation("unexplained", evidence))
    proven[0, probe.cells.rows == focus.row] = True

    found = causes.explain(probe, proven, suspects) or unmasking.explain(probe, suspects)
    if probe.error.isinf().any():
        found.append(_non_finite(probe))
    return Verdict.BUG, found or notes or [Explanation("unexplained", "No known fault matches.")]
