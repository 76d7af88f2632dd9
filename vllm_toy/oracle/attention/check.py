"""The public attention checks and reference. `examine` shows the four steps of a check."""

import warnings
from dataclasses import replace
from typing import overload

import numpy as np
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import flag, from_bhld, parse_keywords, refuse_unknown
from vllm_toy.oracle.attention.advice import FeatureCoverage, alignment_warnings, argument_mixup
from vllm_toy.oracle.attention.call import AttentionCall, build_call, cache_contents, read_lse
from vllm_toy.oracle.attention.exact import apply_inverse_rope, exact_output
from vllm_toy.oracle.attention.measurement import MeasuredCall
from vllm_toy.oracle.attention.problem import Tensors
from vllm_toy.oracle.attention.ragged_call import RaggedCall, build_ragged_call
from vllm_toy.oracle.attention.ragged_check import examine_sequences
from vllm_toy.oracle.attention.spec import (
    CHECK_KEYWORDS,
    FORMULA_KEYWORDS,
    OTHER_NAMES,
    AttentionSpec,
)
from vllm_toy.oracle.finding import OF_EMPTY_TENSORS, Diagnosis, Finding, Numbering, Verdict
from vllm_toy.oracle.op import Progress
from vllm_toy.oracle.precision import of_dtype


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

    Tensors are torch or NumPy, `[B, H, L, D]` or `[B, L, D]`; packed and paged calls have
    FlashAttention's layouts. `spec` states what attention was meant to compute;
    docs/kernels.md lists its keywords.
    """
    refuse_unknown(spec, [*CHECK_KEYWORDS, "progress"], OTHER_NAMES)
    tensors = Tensors(query, key, value, output)
    return examine(tensors, parse_keywords(AttentionSpec, spec), progress=progress)


def assert_attention_close(
    query: object,
    key: object,
    value: object,
    output: object,
    *,
    progress: Progress | None = None,
    fail_on: str = "bug",
    require_exercised: bool = False,
    **spec: object,
) -> None:
    """Raise `AssertionError` if `check_attention` finds a bug, or cannot check anything.

    `fail_on="precision_loss"` raises on that verdict too. A pass that proves less than it seems
    to gives a warning; with `require_exercised`, a keyword that changes nothing raises instead.
    """
    __tracebackhide__ = True  # Makes pytest point at the caller.
    refuse_unknown(spec, [*CHECK_KEYWORDS, "progress", "fail_on", "require_exercised"], OTHER_NAMES)
    if fail_on not in (Verdict.BUG, Verdict.PRECISION_LOSS):
        raise InputError(f"fail_on must be 'bug' or 'precision_loss', not {fail_on!r}")
    require_exercised = flag("require_exercised", require_exercised)

    finding = check_attention(query, key, value, output, progress=progress, **spec)
    if finding.verdict in (Verdict.BUG, Verdict.UNCHECKED, fail_on):
        raise AssertionError(str(finding))
    if require_exercised and finding.not_exercised:
        names = ", ".join(finding.not_exercised)
        raise AssertionError(f"These inputs do not exercise {names}.\n{finding}")
    for caveat in finding.caveats():
        warnings.warn(caveat, stacklevel=2)


@torch.no_grad()
def examine(
    tensors: Tensors,
    spec: AttentionSpec,
    numbering: Numbering | None = None,
    progress: Progress | None = None,
) -> Finding:
    """Judge one attention call, given its parsed spec.

    A `numbering` marks the tensors as slices of a model's, which a program passed. Without one, the
    finding also has advice for a person.
    """
    if spec.is_ragged:  # The same steps, a sequence at a time.
        return examine_sequences(tensors, spec, progress)

    # Step 1, exact.py: what should have been computed.
    call = build_call(tensors.query, tensors.key, tensors.value, spec, numbering)
    output = call.read_output(tensors.output)
    lse = None if spec.lse is None else read_lse(spec.lse, output.shape[:3], call.layout)
    if not output.numel() or not call.problem.num_keys:
        return OF_EMPTY_TENSORS
    cache = cache_contents(call)

    # Steps 2 and 3, rounding/ and comparison/: each row's budget, and its error against that.
    measurement = MeasuredCall.take(call, output, lse, call.rows_to_check(), progress)

    # Step 4, diagnosis/: only on failure.
    finding = measurement.finding(measurement.diagnose_output(cache))

    if numbering is None:
        finding = _with_advice(finding, tensors, measurement)
    if spec.cache_dtype is not None and finding.verdict not in (Verdict.BUG, Verdict.UNCHECKED):
        finding = _as_quantised(finding, spec, output.dtype)
    return finding


def _with_advice(finding: Finding, tensors: Tensors, measurement: MeasuredCall) -> Finding:
    """Add advice for a person, who may have passed wrong arguments or inputs that prove little."""
    call = measurement.call
    if finding.causes == ("unexplained",) and not call.spec.has_functions:
        mixup = argument_mixup(tensors, call, measurement.scan)
        if mixup is not None:
            finding = measurement.finding(Diagnosis(Verdict.BUG, [mixup]))
    finding = measurement.with_dtype_advice(finding)
    if finding.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS):
        coverage = FeatureCoverage(call.spec)
        coverage.observe(measurement.scan)
        finding = replace(finding, not_exercised=coverage.missing)
    if "layout" in finding.causes:  # Then the rows and keys that we counted are heads.
        return finding
    return replace(finding, warnings=alignment_warnings(call))


def _as_quantised(finding: Finding, spec: AttentionSpec, output_dtype: torch.dtype) -> Finding:
    """Report a result that is right for a float8 cache as precision loss, which it still is."""
    if spec.history_is_quantised:
        if finding.verdict != Verdict.ROUNDING:
            return finding
        measure = ". The output is within rounding of attention over the quantised keys and values"
    else:
        measure = ", and the error is within that format's budget, to which the ratio refers"
    evidence = (
        f"The KV cache is quantised to {spec.cache_dtype}{measure}. "
        "--kv-cache-dtype auto avoids the loss."
    )
    return replace(
        finding,
        verdict=Verdict.PRECISION_LOSS,
        causes=("kv_quantised",),
        evidence=(evidence,),
        dtype=of_dtype(output_dtype).name,
    )


@overload
def reference_attention(query: Tensor, key: object, value: object, **spec: object) -> Tensor: ...


@overload
def reference_attention(
    query: np.ndarray, key: object, value: object, **spec: object
) -> np.ndarray: ...


@torch.no_grad()
def reference_attention(
    query: object, key: object, value: object, **spec: object
) -> Tensor | np.ndarray:
    """Compute attention in float64. NumPy inputs give a NumPy result.

    A query that sees no key gives zeros, and one that sees NaN or infinity gives NaN. Hidden
    keys have no effect, whatever they hold.
    """
    refuse_unknown(spec, FORMULA_KEYWORDS, OTHER_NAMES)
    parsed = parse_keywords(AttentionSpec, spec)
    if parsed.is_ragged:
        output = _of_sequences(build_ragged_call(query, key, value, parsed))
    else:
        output = _of_call(build_call(query, key, value, parsed))
    return output if isinstance(query, Tensor) else output.numpy()


def _of_sequences(ragged: RaggedCall) -> Tensor:
    output = torch.zeros(ragged.output_shape, dtype=torch.float64, device=ragged.query.device)
    for sequence in ragged.sequences(torch.arange(output.shape[2])):
        sequence.place.of(output).copy_(_of_call(sequence.call))
    return from_bhld(output, ragged.layout)


def _of_call(call: AttentionCall) -> Tensor:
    problem = call.problem
    output = torch.zeros(problem.output_shape, dtype=torch.float64, device=problem.device)
    if output.numel() and problem.num_keys:
        for batch in range(problem.batch_size):
            output[batch] = exact_output(problem, problem.cells(batch))
    if call.inverse_rope is not None:
        output = apply_inverse_rope(output, call.inverse_rope)
    return from_bhld(output, call.layout)
