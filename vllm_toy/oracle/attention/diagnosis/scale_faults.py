"""Faults in how the scales of float8 keys and values are used."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.wording import listed_values
from vllm_toy.oracle.attention.problem import Cells, Problem
from vllm_toy.oracle.attention.scales import KvScales


def scale_faults(problem: Problem, cells: Cells) -> Iterator[Fault]:
    if problem.kv_scales is None:
        return
    key = problem.kv_scales.key
    value = problem.kv_scales.value
    one = torch.ones_like(key)
    readings = {
        "the scales are ignored": KvScales(one, one),
        "k_scale is ignored": KvScales(one, value),
        "v_scale is ignored": KvScales(key, one),
        "the scales are swapped": KvScales(value, key),
    }
    for words, used in readings.items():
        if not (torch.equal(used.key, key) and torch.equal(used.value, value)):
            fault = with_kv_scales(problem, cells, used)
            yield fault._replace(condition=f"{words}, so {fault.condition}", min_cells=4)


def with_kv_scales(problem: Problem, cells: Cells, used: KvScales) -> Fault:
    """The fault of a kernel that applies `used` instead of the problem's scales."""
    intended = problem.kv_scales
    assert intended is not None
    kv_heads = problem.kv_heads[cells.heads].unique()

    def described(scales: Tensor) -> str:
        shown = scales[cells.batch, kv_heads]
        return listed_values(shown[:1] if (shown == shown[0]).all() else shown)

    condition = (
        f"K is scaled by {described(used.key)} and V by {described(used.value)}, "
        f"not by {described(intended.key)} and {described(intended.value)}"
    )
    key = problem.key * (used.key / intended.key).float()[..., None, None]
    value = problem.value * (used.value / intended.value).float()[..., None, None]
    return Fault("kv_scale", condition, replace(problem, key=key, value=value, kv_scales=used))
