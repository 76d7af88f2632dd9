"""The verdict on one attention call."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_toy.oracle import pattern
from vllm_toy.oracle.attention.call import Call, build_call
from vllm_toy.oracle.attention.comparison.scan import Progress, Scan
from vllm_toy.oracle.attention.comparison.unexercised import not_exercised
from vllm_toy.oracle.attention.diagnosis import wrong_arguments
from vllm_toy.oracle.attention.diagnosis.cache_faults import cache_faults
from vllm_toy.oracle.attention.diagnosis.causes import Explanation
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.verdict import diagnose
from vllm_toy.oracle.attention.reference import turn_tail
from vllm_toy.oracle.attention.rounding.tight_budget import Arithmetic
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS, AttentionSpec
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.keywords import parse_keywords, refuse_unknown
from vllm_toy.oracle.precision import working_precision


class Tensors(NamedTuple):
    """Torch or NumPy, in the spec's layout."""

    query: object
    key: object
    value: object
    output: object


def arithmetic_of(call: Call, output: torch.Tensor) -> Arithmetic:
    inputs = (call.problem.query, call.problem.key, call.problem.value)
    precision = working_precision(call.spec.cache_dtype or call.spec.dtype, (*inputs, output))
    return Arithmetic(precision, rounds_inputs=not all(precision.holds(x) for x in inputs))


def _finding(scan: Scan, verdict: Verdict, explanations: Sequence[Explanation]) -> Finding:
    first_of_each: dict[str, str] = {}
    for cause, evidence in explanations:
        first_of_each.setdefault(cause, evidence)
    first, (batch, head, row) = scan.problem.numbering, scan.worst
    where = [pattern.describe(scan.ratio > 1, scan.rows, first)] if verdict == Verdict.BUG else []
    return Finding(
        verdict=verdict,
        causes=tuple(first_of_each),
        health=scan.health,
        max_abs_error=scan.max_abs_error,
        relative_error=scan.relative_error,
        budget_ratio=float(scan.ratio.max()),
        worst=Location(batch, first.head + head, first.row + row),
        evidence=(*first_of_each.values(), *where),
        rows=scan.num_checked,
        head_ratios=tuple(scan.ratio.amax(dim=(0, 2)).tolist()),
        dtype=scan.arithmetic.precision.name,
    )


def _judge(scan: Scan, suspects: Sequence[Fault], is_coarse_by_design: bool) -> Finding:
    if not scan.num_checked:
        evidence = "No query sees a key with finite inputs."
        return Finding(Verdict.UNCHECKED, health=scan.health, evidence=(evidence,))
    if scan.ratio.max() <= 1:
        return _finding(scan, Verdict.ROUNDING, ())
    verdict, explanations = diagnose(scan, suspects)
    if verdict == Verdict.PRECISION_LOSS and is_coarse_by_design:
        scan.excuse_coarse_rounding()
        return _finding(scan, Verdict.ROUNDING, ())
    return _finding(scan, verdict, explanations)


def _as_quantised(finding: Finding, cache_dtype: str, output_dtype: torch.dtype) -> Finding:
    """A result within a float8 cache's budget has still lost precision."""
    if finding.verdict in (Verdict.BUG, Verdict.UNCHECKED):
        return finding
    evidence = (
        f"The KV cache is quantised to {cache_dtype}, and the error is within that format's "
        "budget, to which the ratio refers. --kv-cache-dtype auto avoids the loss."
    )
    return dataclasses.replace(
        finding,
        verdict=Verdict.PRECISION_LOSS,
        causes=("kv_quantised",),
        evidence=(evidence,),
        dtype=str(output_dtype).removeprefix("torch."),
    )


def _with_advice(finding: Finding, tensors: Tensors, call: Call, scan: Scan) -> Finding:
    """For a person, who may have called the check wrongly or with inputs that prove little."""
    if finding.causes == ("unexplained",):
        mixup = next(wrong_arguments.other_layouts(*tensors, call, scan), None)
        if mixup is not None:
            finding = _finding(scan, Verdict.BUG, [mixup])
    if finding.causes and call.spec.dtype is None:
        advice = wrong_arguments.narrower_dtype(scan)
        if advice is not None:
            finding = dataclasses.replace(finding, evidence=(advice, *finding.evidence))
    if finding.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS):
        finding = dataclasses.replace(finding, not_exercised=not_exercised(scan))
    return finding


@torch.no_grad()
def examine(
    tensors: Tensors,
    spec: AttentionSpec,
    numbering: Numbering | None = None,
    progress: Progress | None = None,
) -> Finding:
    """`check_attention`. Given a `numbering`, the caller is a program, and gets no advice."""
    call = build_call(tensors.query, tensors.key, tensors.value, spec, numbering)
    output = call.read_output(tensors.output)
    if not output.numel() or not call.problem.num_keys:
        return Finding(Verdict.UNCHECKED, evidence=("The tensors are empty.",))
    output_dtype = output.dtype
    arithmetic = arithmetic_of(call, output)
    suspects = cache_faults(call)
    if call.inverse_rope is not None:
        output = turn_tail(output, call.inverse_rope, inverse=False)
        arithmetic = dataclasses.replace(arithmetic, output_roundings=2)

    scan = Scan.run(call.problem, output, arithmetic, call.rows_to_check(), progress)
    finding = _judge(scan, suspects, spec.coarse_by_design)
    if numbering is None:
        finding = _with_advice(finding, tensors, call, scan)
    if spec.cache_dtype is not None:
        finding = _as_quantised(finding, spec.cache_dtype, output_dtype)
    return finding


def check_attention(
    query: object,
    key: object,
    value: object,
    output: object,
    *,
    progress: Progress | None = None,
    **spec: object,
) -> Finding:
    """Say whether `output` differs from exact attention by rounding or by a bug, and why.

    Tensors are torch or NumPy, `[B, H, L, D]` or `[B, L, D]`. `spec` states what attention was
    meant to compute; docs/checking.md lists its keywords.
    """
    refuse_unknown(spec, [*CHECK_KEYWORDS, "progress"])
    tensors = Tensors(query, key, value, output)
    return examine(tensors, parse_keywords(AttentionSpec, spec), progress=progress)


def assert_attention_close(
    query: object,
    key: object,
    value: object,
    output: object,
    *,
    progress: Progress | None = None,
    **spec: object,
) -> None:
    """Raise `AssertionError` if `check_attention` finds a bug, or cannot check anything."""
    __tracebackhide__ = True  # Makes pytest point at the caller.
    finding = check_attention(query, key, value, output, progress=progress, **spec)
    if finding.verdict in (Verdict.BUG, Verdict.UNCHECKED):
        raise AssertionError(str(finding))
