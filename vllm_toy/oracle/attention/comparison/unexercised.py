"""Finds requested features that an input cannot tell from their absence."""

import dataclasses

import torch

from vllm_toy.oracle.attention.comparison.cells import distance
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis.faults import without_each_feature
from vllm_toy.oracle.attention.problem import Cells


def not_exercised(scan: Scan) -> tuple[str, ...]:
    """Features whose absence moves no row past its budget, in up to 256 rows per batch entry."""
    remaining = dict(without_each_feature(scan.problem))
    heads = torch.arange(scan.problem.num_heads)
    for count in sorted({min(8, len(scan.rows)), min(256, len(scan.rows))}):
        rows = scan.rows[torch.linspace(0, len(scan.rows) - 1, count).round().long()]
        for batch in range(len(scan.output)):
            if not remaining:
                return ()
            exact = scan.compare(Cells(batch, heads, rows))
            for name, problem in list(remaining.items()):
                other = dataclasses.replace(exact, problem=problem).expected
                if (distance(other, exact.expected) > exact.tight)[exact.checkable].any():
                    del remaining[name]
    return tuple(remaining)
