"""Mix-ups in how the check was called, which look like bugs until they are undone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import AttentionCall, build_call
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis.probes import first_beyond_coarse
from vllm_toy.oracle.attention.exact.inverse_rope import apply_inverse_rope
from vllm_toy.oracle.attention.problem import Problem, Tensors
from vllm_toy.oracle.attention.rounding.arithmetic import Arithmetic
from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16, TF32
from vllm_toy.oracle.tensors import LAYOUTS, as_float_tensor, to_bhld

_RECHECKED_ROWS = 32


class _Interpretation(NamedTuple):
    """Another way to read the caller's tensors."""

    problem: Problem
    output: Tensor  # [B, H, L, Dv]
    explanation: Explanation


def argument_mixup(tensors: Tensors, call: AttentionCall, scan: Scan) -> Explanation | None:
    """A reading of the same memory under which the output is right."""
    for interpretation in _interpretations(tensors, call, scan.output):
        if _fits(interpretation, scan.arithmetic):
            return interpretation.explanation
    return None


def _interpretations(
    tensors: Tensors, call: AttentionCall, output: Tensor
) -> Iterator[_Interpretation]:
    yield from _other_layouts(tensors, call)

    batch, num_heads, num_rows, width = output.shape
    swapped = Explanation(
        "layout",
        "Cause: the output's head and row axes are swapped in memory, "
        "as after a reshape where a transpose was needed.",
    )
    if num_heads > 1 and num_rows > 1:  # Otherwise the swap moves nothing.
        reshaped_first = output.reshape(batch, num_rows, num_heads, width).transpose(1, 2)
        yield _Interpretation(call.problem, reshaped_first, swapped)
        transposed_first = output.transpose(1, 2).reshape(output.shape)
        yield _Interpretation(call.problem, transposed_first, swapped)

    if call.inverse_rope is not None:
        once = apply_inverse_rope(output, call.inverse_rope)
        missing = Explanation("rope_missing", "Cause: the inverse rotation was not applied.")
        yield _Interpretation(call.problem, once, missing)
        twice = apply_inverse_rope(once, call.inverse_rope)
        turned = Explanation("unexplained", "Cause: the inverse rotation turned the wrong way.")
        yield _Interpretation(call.problem, twice, turned)


def _other_layouts(tensors: Tensors, call: AttentionCall) -> Iterator[_Interpretation]:
    for layout in LAYOUTS:
        if layout == call.layout or len(layout) != len(call.layout):
            continue
        spec = replace(call.spec, layout=layout)
        try:
            problem = build_call(tensors.query, tensors.key, tensors.value, spec).problem
        except InputError:
            continue
        output = to_bhld("output", as_float_tensor("output", tensors.output), layout)
        evidence = (
            f"Cause: all tensors are [{', '.join(layout)}], not "
            f"[{', '.join(call.layout)}]. Pass layout={layout!r} (--layout {layout})."
        )
        yield _Interpretation(problem, output, Explanation("layout", evidence))


def _scan_sample(problem: Problem, output: Tensor, arithmetic: Arithmetic) -> Scan:
    return Scan.run(problem, output, arithmetic, problem.sample_rows(_RECHECKED_ROWS))


def _fits(interpretation: _Interpretation, arithmetic: Arithmetic) -> bool:
    if tuple(interpretation.output.shape) != interpretation.problem.output_shape:
        return False
    scan = _scan_sample(interpretation.problem, interpretation.output, arithmetic)
    if not scan.num_checked:
        return False
    if scan.is_within_budget:
        return True
    # Large logits make the coarse budget wide, so a loose match must also be close.
    return scan.relative_error < 0.1 and first_beyond_coarse(scan) is None


def narrower_dtype(scan: Scan) -> str | None:
    """Advice for a result that a format other than the assumed one would explain."""
    return _widened_output(scan) or _narrow_products(scan)


def _widened_output(scan: Scan) -> str | None:
    # An output of zeros and ones is exact in any format, and gives nothing away.
    last_rows = scan.output[0, 0, -8:]
    if len(last_rows.float().unique()) <= 3:
        return None
    for narrow in (BFLOAT16, FLOAT16):
        if narrow.roundoff > scan.arithmetic.precision.roundoff and narrow.holds(scan.output):
            return (
                f"Every output value is exact in {narrow.name}, so it was probably widened. "
                f"If the kernel worked in {narrow.name}, pass dtype={narrow.name!r} "
                f"(--dtype {narrow.name})."
            )
    return None


def _narrow_products(scan: Scan) -> str | None:
    is_wide = scan.arithmetic.precision.roundoff < FLOAT16.roundoff
    # The coarser format must be needed everywhere, not just cover one wrong row.
    is_widespread = (scan.ratio > 1).double().mean() > 0.5
    if not (is_wide and is_widespread and scan.relative_error < 0.05):
        return None
    for narrow in (TF32, BFLOAT16):
        arithmetic = Arithmetic.of(scan.problem, narrow, scan.arithmetic.output_roundings)
        if _scan_sample(scan.problem, scan.output, arithmetic).is_within_budget:
            return (
                f"The error is within {narrow.name} rounding. If the kernel multiplies in "
                f"{narrow.name}, pass dtype={narrow.name!r} (--dtype {narrow.name})."
            )
    return None
