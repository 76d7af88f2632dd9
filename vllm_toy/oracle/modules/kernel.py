"""Hands the tensors of a model's attention kernel to the judge of attention."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.call import build_call
from vllm_toy.oracle.attention.exact import exact_output
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import Cells
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Explanation, Finding, Numbering, Verdict
from vllm_toy.oracle.modules.judge import LEAST_GAIN, MIN_GROUP
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.wording import spans
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.reference.noise import BFLOAT16
from vllm_toy.reference.source import Formats

_PURE = 0.8  # The share of a row's error that its gain must make up.
_OUTNUMBERED = 4  # So many rows must have a gain for each that has the opposite one.


def kernel_case(
    tensors: Mapping[AttentionTensor, Tensor],
    spec: AttentionSpec,
    formats: Formats,
    numbering: Numbering,
) -> Case[AttentionSpec]:
    """Return the call as a case, which is allowed the rounding that the device declares."""
    named = {
        "query": tensors[AttentionTensor.QUERY],
        "key": tensors[AttentionTensor.KEY],
        "value": tensors[AttentionTensor.VALUE],
        "output": tensors[AttentionTensor.ATTENDED],
    }
    spec = replace(
        spec,
        dtype="tf32" if formats.uses_tf32 else None,
        cache_dtype=formats.kv_cache,
        coarse_by_design=formats.rounds_logits,
    )
    return Case(ATTENTION, named, spec, numbering)


def judge_kernel(case: Case[AttentionSpec]) -> Finding:
    """Judge the call. A float8 cache was asked for, so here it is no loss of precision."""
    finding = case.judge()
    if finding.causes == ("kv_quantised",):
        return replace(finding, verdict=Verdict.ROUNDING, causes=(), evidence=())
    return finding


def common_gain(case: Case[AttentionSpec]) -> Explanation | None:
    """Find tokens whose whole output is too large, or too small, by more than rounding gives.

    One head's row may be scaled that far by a coarse softmax, so the judge of attention allows it.
    But that scales each head and token its own way. The case is `[N, H, D]`.
    """
    query, key, value = case.pick("query", "key", "value")
    call = build_call(query, key, value, case.spec, case.numbering)
    cells = Cells(0, torch.arange(call.problem.num_heads), call.rows_to_check())
    expected = exact_output(call.problem, cells).transpose(0, 1).flatten(1)
    error = case.tensors["output"][cells.rows].flatten(1) - expected
    size = expected.norm(dim=1)
    gain = torch.linalg.vecdot(error, expected) / size.square()
    is_pure = gain.abs() * size > _PURE * error.norm(dim=1)
    is_clear = is_pure & (gain.abs() > LEAST_GAIN * BFLOAT16)
    others, most = sorted([is_clear & (gain < 0), is_clear & (gain > 0)], key=torch.count_nonzero)
    if most.sum() < MIN_GROUP + _OUTNUMBERED * others.sum():
        return None
    factor = 1 + gain[most].median()
    where = f"in rows {spans(cells.rows[most].tolist())}"
    return Explanation("gain", f"Cause: its output is {factor:.4g} times the right one, {where}.")
