"""Finds requested features that an input cannot tell from their absence."""

from dataclasses import replace

import torch

from vllm_toy.oracle.attention.comparison.cells import Comparison
from vllm_toy.oracle.attention.comparison.errors import distance
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.problem import Problem

# A few rows settle most features, and then the larger sample is never computed.
_SAMPLE_SIZES = (8, 256)


def not_exercised(scan: Scan) -> tuple[str, ...]:
    """Features whose absence moves no row past its budget, in up to 256 rows per batch entry."""
    problem = scan.problem
    remaining = _without_each_feature(problem)
    counts = {min(size, len(scan.rows)) for size in _SAMPLE_SIZES}
    for count in sorted(counts):
        places = torch.linspace(0, len(scan.rows) - 1, count).round().long()
        for batch in range(problem.batch_size):
            if not remaining:
                return ()
            comparison = scan.compare(problem.cells(batch, scan.rows[places]))
            for feature, without in list(remaining.items()):
                if _differs(comparison, without):
                    del remaining[feature]
    return tuple(remaining)


def _differs(comparison: Comparison, other: Problem) -> bool:
    shift = distance(comparison.against(other).expected, comparison.expected)
    return bool((shift > comparison.tight)[comparison.checkable].any())


def _without_each_feature(problem: Problem) -> dict[str, Problem]:
    """Each requested feature, with the problem that results from ignoring it."""
    without = {}
    if problem.attn_mask is not None:
        without["attn_mask"] = replace(problem, attn_mask=None)
    if problem.is_causal:
        without["is_causal"] = replace(problem, is_causal=False)
    if problem.query_offset:
        without["query_offset"] = replace(problem, query_offset=0)
    if problem.window is not None:
        without["window"] = replace(problem, window=None)
    if problem.softcap is not None:
        without["softcap"] = replace(problem, softcap=None)
    if problem.sinks is not None:
        without["sinks"] = replace(problem, sinks=None)
    if problem.alibi_slopes is not None:
        without["alibi_slopes"] = replace(problem, alibi_slopes=None)
    if problem.seq_lens is not None:
        without["seq_lens"] = replace(problem, seq_lens=None)
    if problem.key_indices is not None:
        without["key_indices"] = replace(problem, key_indices=None)
    default_scale = problem.head_size**-0.5
    if abs(problem.scale / default_scale - 1) > 1e-6:
        without["scale"] = replace(problem, scale=default_scale)
    tiled = problem.tiled_kv_heads()
    if tiled is not None:
        without["grouped queries"] = replace(problem, kv_heads=tiled)
    return without
