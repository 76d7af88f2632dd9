"""Fits the KV head that each query head read."""

from dataclasses import replace

import torch

from vllm_toy.oracle.attention.comparison.cells import CellComparison
from vllm_toy.oracle.attention.diagnosis.faults import Fault


def fit_kv_heads(probe: CellComparison) -> Fault | None:
    """Give each query head the KV head that suits its output best."""
    problem = probe.problem
    if problem.num_kv_heads == 1:
        return None
    last_rows = probe.at_rows(torch.arange(len(probe.cells.rows))[-4:])
    errors = []  # For each KV head, the error of each query head, [h].
    for kv_head in range(problem.num_kv_heads):
        all_on_it = replace(problem, kv_heads=torch.full_like(problem.kv_heads, kv_head))
        errors.append(last_rows.against(all_on_it).error.sum(dim=1))
    heads = probe.cells.heads
    kv_heads = problem.kv_heads.clone()
    kv_heads[heads] = torch.stack(errors).argmin(dim=0).cpu()

    moved = heads[kv_heads[heads] != problem.kv_heads[heads]].tolist()
    if not moved:
        return None
    head = problem.numbering.head + moved[0]
    used = problem.numbering.kv_head + int(kv_heads[moved[0]])
    meant = problem.numbering.kv_head + int(problem.kv_heads[moved[0]])
    condition = f"query head {head} uses KV head {used}, not {meant}"
    if len(moved) > 1:
        condition += ", and other heads are mixed up too"
    return Fault("gqa_order", condition, replace(problem, kv_heads=kv_heads))
