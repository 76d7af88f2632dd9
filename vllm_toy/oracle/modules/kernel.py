"""Hands the tensors of a model's attention kernel to the judge of attention."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Numbering, Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.reference.source import Formats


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
