"""Mix-ups in how the check was called, which look like bugs until they are undone."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.call import Call, build_call
from vllm_toy.oracle.attention.comparison.scan import Scan
from vllm_toy.oracle.attention.diagnosis.causes import Explanation
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.reference import turn_tail
from vllm_toy.oracle.attention.rounding.tight_budget import Arithmetic
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16, TF32
from vllm_toy.oracle.tensors import LAYOUTS, as_float_tensor, to_bhld

_ROWS = 32


def _sample(problem: Problem, output: torch.Tensor, arithmetic: Arithmetic) -> Scan:
    return Scan.run(problem, output, arithmetic, problem.sample_rows(_ROWS))


def _fits(problem: Problem, output: torch.Tensor, arithmetic: Arithmetic) -> bool:
    if tuple(output.shape) != problem.output_shape:
        return False
    scan = _sample(problem, output, arithmetic)
    # Large logits make the coarse budget wide, so a loose match must also be close.
    close = scan.ratio.max() <= 1 or (scan.relative_error < 0.1 and not scan.first_beyond_coarse())
    return bool(scan.num_checked and close)


def other_layouts(
    query: object, key: object, value: object, given_output: object, call: Call, scan: Scan
) -> Iterator[Explanation]:
    """Readings of the same memory under which the output is right."""
    problem, output, arithmetic = scan.problem, scan.output, scan.arithmetic
    for layout in LAYOUTS:
        if layout != call.layout and len(layout) == len(call.layout):
            with contextlib.suppress(InputError):
                spec = dataclasses.replace(call.spec, layout=layout)
                other = build_call(query, key, value, spec).problem
                if _fits(
                    other,
                    to_bhld("output", as_float_tensor("output", given_output), layout),
                    arithmetic,
                ):
                    yield Explanation(
                        "layout",
                        f"Matches if all tensors are [{', '.join(layout)}], not "
                        f"[{', '.join(call.layout)}]. Pass layout={layout!r} (--layout {layout}).",
                    )
    batch, num_heads, num_rows, width = output.shape
    for reading in (
        output.reshape(batch, num_rows, num_heads, width).transpose(1, 2),
        output.transpose(1, 2).reshape(output.shape),
    ):
        if _fits(problem, reading, arithmetic):
            yield Explanation(
                "layout",
                "Matches if the output's head and row axes are swapped in memory, "
                "as after a reshape where a transpose was needed.",
            )
    if call.inverse_rope is not None:
        for times, what in ((1, "was not applied"), (2, "turned the wrong way")):
            output = turn_tail(output, call.inverse_rope, inverse=True)
            if _fits(problem, output, arithmetic):
                cause = "rope_missing" if times == 1 else "unexplained"
                yield Explanation(cause, f"Matches if the inverse rotation {what}.")


def narrower_dtype(scan: Scan) -> str | None:
    """Advice for a result that a format other than the assumed one would explain."""
    problem, precision = scan.problem, scan.arithmetic.precision
    inputs = (problem.query, problem.key, problem.value)
    for narrow in (BFLOAT16, FLOAT16):
        # An output of zeros and ones is exact in any format, and gives nothing away.
        varied = len(scan.output[0, 0, -8:].float().unique()) > 3
        if narrow.roundoff > precision.roundoff and varied and narrow.holds(scan.output):
            return (
                f"Every output value is exact in {narrow.name}, so it was probably widened. "
                f"If the kernel worked in {narrow.name}, pass dtype={narrow.name!r} "
                f"(--dtype {narrow.name})."
            )
    if precision.roundoff < FLOAT16.roundoff and scan.relative_error < 0.05:
        for narrow in (TF32, BFLOAT16):
            rounds_inputs = not all(narrow.holds(x) for x in inputs)
            arithmetic = dataclasses.replace(
                scan.arithmetic, precision=narrow, rounds_inputs=rounds_inputs
            )
            # The coarser format must be needed everywhere, not just cover one wrong row.
            widespread = (scan.ratio > 1).double().mean() > 0.5
            if widespread and _sample(problem, scan.output, arithmetic).ratio.max() <= 1:
                return (
                    f"The error is within {narrow.name} rounding. If the kernel multiplies in "
                    f"{narrow.name}, pass dtype={narrow.name!r} (--dtype {narrow.name})."
                )
    return None
