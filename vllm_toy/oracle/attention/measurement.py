"""Measures one plain call's errors against their budgets, and turns them into a finding."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_toy.oracle.attention.advice import narrower_dtype
from vllm_toy.oracle.attention.call import AttentionCall, CacheContents
from vllm_toy.oracle.attention.comparison.float8_row import Float8Row
from vllm_toy.oracle.attention.comparison.lse import LseScan
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis.candidates import cache_faults
from vllm_toy.oracle.attention.diagnosis.outliers import KernelContext
from vllm_toy.oracle.attention.diagnosis.verdict import diagnose
from vllm_toy.oracle.attention.exact import undo_inverse_rope
from vllm_toy.oracle.attention.rounding.budgets import Arithmetic
from vllm_toy.oracle.finding import (
    JUST_ROUNDING,
    Diagnosis,
    Explanation,
    Finding,
    Verdict,
    worst_of,
)
from vllm_toy.oracle.op import Progress
from vllm_toy.oracle.precision import working_precision
from vllm_toy.oracle.wording import describe_wrong_rows

_NON_FINITE_WITHOUT_KEYS = Explanation(
    "non_finite",
    "The output holds NaN or infinity in rows that see no key. The next layer spreads that to "
    "every row, masked or not; write zeros there.",
)


def arithmetic_of(call: AttentionCall, output: Tensor) -> Arithmetic:
    """What the kernel may round, from the spec and the dtypes of its inputs and `output`."""
    spec = call.spec
    declared = spec.dtype if spec.history_is_quantised else spec.cache_dtype or spec.dtype
    precision = working_precision(declared, (*call.operands, output))
    if spec.history_is_quantised and precision.is_float8:
        return Arithmetic(precision)  # Q, K and V are exact in float8, but for their scales.
    return Arithmetic.of(call.problem, precision, spec.output_roundings or 1)


def _is_float8_decode(call: AttentionCall, arithmetic: Arithmetic) -> bool:
    """Whether this is one row with exact float8 operands, so that only its weights are rounded."""
    is_exact = call.spec.history_is_quantised and arithmetic.precision.is_float8
    return is_exact and call.problem.num_rows == 1


@dataclass(frozen=True)
class MeasuredCall:
    """A call with the errors of its output, its log-sum-exp and its float8 weights measured."""

    call: AttentionCall
    scan: Scan
    lse: LseScan | None
    float8_row: Float8Row | None

    @classmethod
    def take(
        cls,
        call: AttentionCall,
        output: Tensor,
        lse: Tensor | None,
        rows: Tensor,
        progress: Progress | None = None,
    ) -> "MeasuredCall":
        """Measure the ascending `rows` of `output`, `[B, H, L, Dv]`, and `lse`, `[B, H, L]`."""
        arithmetic = arithmetic_of(call, output)
        if call.inverse_rope is not None:
            output = undo_inverse_rope(output, call.inverse_rope)
            arithmetic = replace(arithmetic, output_roundings=2)
        scan = Scan.run(call.problem, output, arithmetic, rows, progress)
        lse_scan = None if lse is None else LseScan.run(call.problem, lse, arithmetic, rows)
        float8_row = Float8Row.run(scan) if _is_float8_decode(call, arithmetic) else None
        return cls(call, scan, lse_scan, float8_row)

    def diagnose_output(
        self, cache: CacheContents, other_sequences: Iterable[Scan] = ()
    ) -> Diagnosis:
        """Diagnose the output of the rows that see keys, if any is outside its budget.

        `other_sequences` are scans of the same kernel in the same packed or paged call.
        """
        scan = self.scan
        if scan.is_within_budget:
            return JUST_ROUNDING
        kernel = KernelContext(self.call.spec.coarse_by_design, other_sequences)
        diagnosis = diagnose(scan, list(cache_faults(scan.problem, cache)), kernel)
        if diagnosis.verdict == Verdict.PRECISION_LOSS and kernel.is_coarse_by_design:
            scan.allow_coarse_rounding()
            return JUST_ROUNDING
        return diagnosis

    def ratio(self) -> Tensor:
        """Each row's worst error over its budget, `[B, H, r]`, in all that the kernel returned."""
        ratio = self.scan.ratio
        if self.lse is not None:
            ratio = ratio.maximum(self.lse.ratio)
        if self.float8_row is not None:
            ratio = ratio.maximum(self.float8_row.ratio)
        if self.scan.nan_without_keys is not None:
            ratio = ratio.masked_fill(self.scan.nan_without_keys, torch.inf)
        return ratio

    def finding(self, of_output: Diagnosis) -> Finding:
        """Build the finding from the measured figures and the output's diagnosis."""
        scan = self.scan
        problem = scan.problem
        num_skipped_rows = problem.num_rows - len(scan.rows)
        finding = Finding(
            Verdict.UNCHECKED,
            health=scan.health,
            evidence=("No query sees a key with finite inputs.",),
            rows_not_sampled=problem.batch_size * problem.num_heads * num_skipped_rows,
            rows_without_keys=scan.num_without_keys,
            rows_non_finite=scan.num_non_finite,
        )
        if not scan.num_checked:
            return finding

        diagnosis = self._with_other_results(of_output)
        ratio = self.ratio()
        evidence = diagnosis.evidence
        if diagnosis.verdict == Verdict.BUG:
            evidence += (describe_wrong_rows(ratio > 1, scan.rows, problem.numbering),)
        return replace(
            finding,
            verdict=diagnosis.verdict,
            causes=diagnosis.causes,
            max_abs_error=scan.max_abs_error,
            relative_error=scan.relative_error,
            budget_ratio=float(ratio.max()),
            worst=problem.numbering.locate(scan.place_of_largest(ratio)),
            evidence=evidence,
            rows=scan.num_checked,
            head_ratios=tuple(ratio.amax(dim=(0, 2)).tolist()),
            dtype=scan.arithmetic.precision.name,
        )

    def with_dtype_advice(self, finding: Finding) -> Finding:
        """Suggest `dtype` to a person who may have widened the tensors without saying so."""
        if self.scan.is_within_budget or self.call.spec.dtype is not None:
            return finding
        advice = narrower_dtype(self.scan)
        if advice is None:
            return finding
        return replace(finding, evidence=(advice, *finding.evidence))

    def _with_other_results(self, of_output: Diagnosis) -> Diagnosis:
        """Merge in the rows without keys and the other scans. The worst verdict's causes count."""
        parts = [of_output]
        if self.scan.nan_without_keys is not None:
            parts.append(Diagnosis(Verdict.BUG, [_NON_FINITE_WITHOUT_KEYS]))
        # Most faults that spoil the output spoil the log-sum-exp too, which then says nothing new.
        if self.lse is not None and of_output.verdict != Verdict.BUG:
            parts.append(self.lse.diagnosis())
        if self.float8_row is not None and of_output.verdict != Verdict.BUG:
            parts.append(self.float8_row.diagnosis())
        if len(parts) == 1:
            return of_output
        verdict = worst_of(part.verdict for part in parts)
        worst = [part for part in parts if part.verdict == verdict]
        return Diagnosis(verdict, [found for part in worst for found in part.explanations])
