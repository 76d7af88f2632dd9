"""The verdict on one attention call. `examine` leads its tensors through the four steps."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle import pattern
from vllm_toy.oracle.attention.cache_contents import CacheContents, cache_contents
from vllm_toy.oracle.attention.call import Call, build_call
from vllm_toy.oracle.attention.comparison.scan import Progress, Scan
from vllm_toy.oracle.attention.comparison.unexercised import not_exercised
from vllm_toy.oracle.attention.diagnosis import wrong_arguments
from vllm_toy.oracle.attention.diagnosis.cache_faults import cache_faults
from vllm_toy.oracle.attention.diagnosis.verdict import diagnose
from vllm_toy.oracle.attention.exact.inverse_rope import undo_inverse_rope
from vllm_toy.oracle.attention.problem import Tensors
from vllm_toy.oracle.attention.rounding.arithmetic import Arithmetic
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS, AttentionSpec
from vllm_toy.oracle.finding import JUST_ROUNDING, Diagnosis, Finding, Numbering, Verdict
from vllm_toy.oracle.keywords import parse_keywords, refuse_unknown
from vllm_toy.oracle.precision import of_dtype, working_precision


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


@torch.no_grad()
def examine(
    tensors: Tensors,
    spec: AttentionSpec,
    numbering: Numbering | None = None,
    progress: Progress | None = None,
) -> Finding:
    """`check_attention`. Given a `numbering`, the caller is a program, and gets no advice."""
    # Step 1, exact/: what should have been computed.
    call = build_call(tensors.query, tensors.key, tensors.value, spec, numbering)
    output = call.read_output(tensors.output)
    if not output.numel() or not call.problem.num_keys:
        return Finding(Verdict.UNCHECKED, evidence=("The tensors are empty.",))
    cache = cache_contents(call)

    # Step 2, rounding/: what a sound kernel may round, which sets each row's budget.
    arithmetic = arithmetic_of(call, output)

    # Step 3, comparison/: each row's error against its budget. The scan works out the exact rows
    # and their budgets as it goes.
    scan = _compare(call, output, arithmetic, progress)
    if not scan.num_checked:
        evidence = "No query sees a key with finite inputs."
        return Finding(Verdict.UNCHECKED, health=scan.health, evidence=(evidence,))

    # Step 4, diagnosis/: only on failure.
    diagnosis = JUST_ROUNDING if scan.is_within_budget else _diagnose(scan, spec, cache)

    finding = _finding(scan, diagnosis)
    if numbering is None:
        finding = _with_advice(finding, tensors, call, scan)
    if spec.cache_dtype is not None and finding.verdict != Verdict.BUG:
        finding = _as_quantised(finding, spec.cache_dtype, output.dtype)
    return finding


def arithmetic_of(call: Call, output: Tensor) -> Arithmetic:
    problem = call.problem
    declared = call.spec.cache_dtype or call.spec.dtype
    precision = working_precision(declared, (problem.query, problem.key, problem.value, output))
    return Arithmetic.of(problem, precision)


def _compare(call: Call, output: Tensor, arithmetic: Arithmetic, progress: Progress | None) -> Scan:
    if call.inverse_rope is not None:
        output = undo_inverse_rope(output, call.inverse_rope)
        arithmetic = replace(arithmetic, output_roundings=2)
    return Scan.run(call.problem, output, arithmetic, call.rows_to_check(), progress)


def _diagnose(scan: Scan, spec: AttentionSpec, cache: CacheContents) -> Diagnosis:
    suspects = list(cache_faults(scan.problem, cache))
    diagnosis = diagnose(scan, suspects)
    if diagnosis.verdict == Verdict.PRECISION_LOSS and spec.coarse_by_design:
        scan.excuse_coarse_rounding()
        return JUST_ROUNDING
    return diagnosis


def _finding(scan: Scan, diagnosis: Diagnosis) -> Finding:
    numbering = scan.problem.numbering
    evidence = diagnosis.evidence
    if diagnosis.verdict == Verdict.BUG:
        evidence += (pattern.describe(scan.ratio > 1, scan.rows, numbering),)
    return Finding(
        verdict=diagnosis.verdict,
        causes=diagnosis.causes,
        health=scan.health,
        max_abs_error=scan.max_abs_error,
        relative_error=scan.relative_error,
        budget_ratio=float(scan.ratio.max()),
        worst=numbering.locate(scan.worst),
        evidence=evidence,
        rows=scan.num_checked,
        head_ratios=tuple(scan.ratio.amax(dim=(0, 2)).tolist()),
        dtype=scan.arithmetic.precision.name,
    )


def _with_advice(finding: Finding, tensors: Tensors, call: Call, scan: Scan) -> Finding:
    """For a person, who may have called the check wrongly or with inputs that prove little."""
    if finding.causes == ("unexplained",):
        mixup = wrong_arguments.other_reading(tensors, call, scan)
        if mixup is not None:
            finding = _finding(scan, Diagnosis(Verdict.BUG, [mixup]))
    if finding.causes and call.spec.dtype is None:
        advice = wrong_arguments.narrower_dtype(scan)
        if advice is not None:
            finding = replace(finding, evidence=(advice, *finding.evidence))
    if finding.verdict != Verdict.BUG:
        finding = replace(finding, not_exercised=not_exercised(scan))
    return finding


def _as_quantised(finding: Finding, cache_dtype: str, output_dtype: torch.dtype) -> Finding:
    """A result within a float8 cache's budget has still lost precision."""
    evidence = (
        f"The KV cache is quantised to {cache_dtype}, and the error is within that format's "
        "budget, to which the ratio refers. --kv-cache-dtype auto avoids the loss."
    )
    return replace(
        finding,
        verdict=Verdict.PRECISION_LOSS,
        causes=("kv_quantised",),
        evidence=(evidence,),
        dtype=of_dtype(output_dtype).name,
    )
