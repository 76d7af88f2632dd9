"""The verdict on one attention call."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm_toy.errors import InputError
from vllm_toy.oracle import pattern
from vllm_toy.oracle.attention.comparison.scan import Progress, Scan
from vllm_toy.oracle.attention.diagnosis import wrong_arguments as mixups
from vllm_toy.oracle.attention.diagnosis.cache_faults import Listing, cache_faults, listing_fault
from vllm_toy.oracle.attention.diagnosis.causes import Explanation
from vllm_toy.oracle.attention.diagnosis.faults import Fault
from vllm_toy.oracle.attention.diagnosis.verdict import diagnose
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.reference import turn_tail
from vllm_toy.oracle.attention.rounding.budget import Arithmetic
from vllm_toy.oracle.attention.spec import KEYWORDS, Call, chosen_rows, parse_call, refuse_unknown
from vllm_toy.oracle.attention.unexercised import not_exercised
from vllm_toy.oracle.finding import Finding, Location, Numbering, Verdict
from vllm_toy.oracle.precision import working_precision
from vllm_toy.oracle.tensors import as_float_tensor, from_bhld, to_bhld

CHECK_KEYWORDS = (*KEYWORDS, "dtype", "max_rows", "rows", "cached_key", "cached_value", "progress")


def _read_output(output: Any, call: Call) -> torch.Tensor:
    output = as_float_tensor("output", output).to(call.problem.query.device)
    shape = from_bhld(torch.empty(call.problem.output_shape, device="meta"), call.layout).shape
    if output.shape != shape:
        hint = " (another layout of the same size)" if output.numel() == shape.numel() else ""
        raise InputError(
            f"output must be [{', '.join(call.layout)}] = {list(shape)}, "
            f"not {list(output.shape)}{hint}"
        )
    return to_bhld("output", output, call.layout)


def arithmetic_of(problem: Problem, output: torch.Tensor, dtype: object) -> Arithmetic:
    inputs = (problem.query, problem.key, problem.value)
    precision = working_precision(dtype, (*inputs, output))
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


@torch.no_grad()
def examine(
    tensors: tuple[Any, Any, Any, Any],
    spec: Mapping[str, Any],
    numbering: Numbering | None = None,
    listing: Listing | None = None,
    is_coarse_by_design: bool = False,
) -> Finding:
    """`check_attention`. Given a `numbering`, the caller is a program, and gets no advice."""
    refuse_unknown(spec, CHECK_KEYWORDS)
    spec = dict(spec)
    dtype, max_rows = spec.pop("dtype", None), spec.pop("max_rows", None)
    cached = spec.pop("cached_key", None), spec.pop("cached_value", None)
    progress: Progress | None = spec.pop("progress", None)
    rows = spec.pop("rows", None)
    call = parse_call(*tensors[:3], spec, numbering)
    problem, got = call.problem, _read_output(tensors[3], call)
    if not got.numel() or not problem.num_keys:
        return Finding(Verdict.UNCHECKED, evidence=("The tensors are empty.",))
    arithmetic = arithmetic_of(problem, got, dtype)
    suspects = cache_faults(call, *cached)
    if listing is not None:
        suspects.append(listing_fault(call, listing))
    if call.inverse_rope is not None:
        got = turn_tail(got, call.inverse_rope, inverse=False)
        arithmetic = dataclasses.replace(arithmetic, output_roundings=2)

    scan = Scan.run(problem, got, arithmetic, chosen_rows(problem, rows, max_rows), progress)
    finding = _judge(scan, suspects, is_coarse_by_design)
    if numbering is not None:
        return finding
    layouts = mixups.other_layouts(tensors, spec, call, scan)
    if finding.causes == ("unexplained",) and (mixup := next(layouts, None)):
        finding = _finding(scan, Verdict.BUG, [mixup])
    if finding.causes and dtype is None and (advice := mixups.narrower_dtype(scan)):
        finding = dataclasses.replace(finding, evidence=(advice, *finding.evidence))
    if finding.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS):
        finding = dataclasses.replace(finding, not_exercised=not_exercised(scan))
    return finding


def check_attention(query: Any, key: Any, value: Any, output: Any, **spec: Any) -> Finding:
    """Say whether `output` differs from exact attention by rounding or by a bug, and why.

    Tensors are torch or NumPy, `[B, H, L, D]` or `[B, L, D]`. `spec` states what attention was
    meant to compute; docs/checking.md lists its keywords.
    """
    return examine((query, key, value, output), spec)


def assert_attention_close(query: Any, key: Any, value: Any, output: Any, **spec: Any) -> None:
    """Raise `AssertionError` if `check_attention` finds a bug, or cannot check anything."""
    __tracebackhide__ = True  # Makes pytest point at the caller.
    finding = check_attention(query, key, value, output, **spec)
    if finding.verdict in (Verdict.BUG, Verdict.UNCHECKED):
        raise AssertionError(str(finding))
