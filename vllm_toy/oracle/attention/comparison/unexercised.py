"""Finds requested features that an input cannot tell from their absence."""

from dataclasses import replace

import torch

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.comparison.errors import distance
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.spec import END, AttentionSpec

# A few rows settle most features, and then the larger sample is never computed.
_COVERAGE_ROWS = (8, 256)


class FeatureCoverage:
    """Collects the features that were asked for, over the scans of one call."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._is_exercised: dict[str, bool] = {}

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(name for name, is_exercised in self._is_exercised.items() if not is_exercised)

    def observe(self, scan: Scan) -> None:
        """Mark the features whose absence moves a row past its budget, in up to 256 per entry."""
        problem = scan.problem
        if not scan.num_checked or scan.nan_without_keys is not None:
            return
        remaining = {
            name: without
            for name, without in _without_each_feature(problem, self._spec).items()
            if not self._is_exercised.setdefault(name, False)
        }
        counts = {min(size, len(scan.rows)) for size in _COVERAGE_ROWS}
        for count in sorted(counts):
            places = torch.linspace(0, len(scan.rows) - 1, count).round().long()
            for batch in range(problem.batch_size):
                if not remaining:
                    return
                comparison = scan.compare(problem.cells(batch, scan.rows[places]))
                for name, without in list(remaining.items()):
                    if _differs(comparison, without):
                        self._is_exercised[name] = True
                        del remaining[name]


def _differs(comparison: CellComparison, other: Problem) -> bool:
    shift = distance(comparison.against(other).expected, comparison.expected)
    return bool((shift > comparison.tight)[comparison.checkable].any())


def _without_each_feature(problem: Problem, spec: AttentionSpec) -> dict[str, Problem]:
    """Each requested feature, with the problem that results from ignoring it."""
    without = {}
    if problem.attn_mask is not None:
        without[problem.mask_name] = replace(problem, attn_mask=None)
    # A lone query that is asked to stand on the last key has no later key, whatever the input.
    is_at_end = spec.query_offset == END or (spec.is_ragged and spec.query_offset is None)
    if spec.is_causal and not (is_at_end and problem.num_rows == 1):
        without["is_causal"] = replace(problem, is_causal=False)
    if problem.query_offset and spec.query_offset is not None:
        without["query_offset"] = replace(problem, query_offset=0)
    if problem.window is not None or problem.lookahead is not None:
        without["window"] = problem.without_window()
    if problem.score_mod is not None:
        without["score_mod"] = replace(problem, score_mod=None)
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
