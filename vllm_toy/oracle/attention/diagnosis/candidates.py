"""The known faults that need no fitting."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.mask_faults import mask_faults
from vllm_toy.oracle.attention.diagnosis.scale_faults import scale_faults
from vllm_toy.oracle.attention.diagnosis.storage_faults import storage_faults
from vllm_toy.oracle.attention.problem import Cells, Problem


def candidates(problem: Problem, cells: Cells) -> Iterator[Fault]:
    """Of two with the same output, the first reads better."""
    yield from storage_faults(problem)
    yield from mask_faults(problem, cells.batch)
    yield from scale_faults(problem, cells)
    tiled = problem.tiled_kv_heads()
    if tiled is not None:
        used = _first_heads(problem, tiled)
        meant = _first_heads(problem, problem.kv_heads)
        condition = f"query heads use KV heads [{used}, ...], not [{meant}, ...]"
        yield Fault("gqa_order", condition, replace(problem, kv_heads=tiled))
    if problem.softcap is not None:
        condition = f"the softcap of {problem.softcap:g} is ignored"
        yield Fault("softcap_dropped", condition, replace(problem, softcap=None), min_cells=4)
    if problem.sinks is not None:
        condition = "the sinks are ignored"
        yield Fault("sinks_dropped", condition, replace(problem, sinks=None), min_cells=4)
    if problem.alibi_slopes is not None:
        condition = "ALiBi is ignored"
        yield Fault("alibi_dropped", condition, replace(problem, alibi_slopes=None), min_cells=4)
    if problem.score_mod is not None:
        condition = "score_mod is ignored"
        yield Fault("score_mod_dropped", condition, replace(problem, score_mod=None), min_cells=4)


def _first_heads(problem: Problem, kv_heads: Tensor) -> str:
    numbers = kv_heads[:8] + problem.numbering.kv_head
    return ", ".join(map(str, numbers.tolist()))
