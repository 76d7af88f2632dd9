"""Advice for a person who calls a check, on mixed-up arguments and on inputs that prove little.

A wrong layout or dtype looks like a bug in the kernel until it is undone. A feature that changes
nothing on the given inputs makes a pass look stronger than it is.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import LAYOUTS, as_float_tensor, to_bhld
from vllm_toy.oracle.attention.call import AttentionCall, build_call
from vllm_toy.oracle.attention.comparison.cells import CellComparison, distance
from vllm_toy.oracle.attention.comparison.scan import Scan, first_beyond_coarse
from vllm_toy.oracle.attention.exact import apply_inverse_rope
from vllm_toy.oracle.attention.problem import Problem, Tensors, evenly_spaced
from vllm_toy.oracle.attention.rounding.budgets import Arithmetic
from vllm_toy.oracle.attention.spec import END, NO_LIMIT, AttentionSpec
from vllm_toy.oracle.finding import Explanation
from vllm_toy.oracle.precision import BFLOAT16, FLOAT16, TF32

_RECHECKED_ROWS = 32

# A few rows settle most features, and then the larger sample is never computed.
_COVERAGE_ROWS = (8, 256)


class _Interpretation(NamedTuple):
    """Another way to read the caller's tensors."""

    problem: Problem
    output: Tensor  # [B, H, L, Dv]
    explanation: Explanation


def argument_mixup(tensors: Tensors, call: AttentionCall, scan: Scan) -> Explanation | None:
    """Explain a failure by another layout or output rotation, if one makes the output right."""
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
    """Advice to pass `dtype`, if a format narrower than the assumed one explains the result."""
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


def alignment_warnings(call: AttentionCall) -> tuple[str, ...]:
    """Warn if a causal mask or window is aligned top-left only because no offset was given."""
    spec = call.spec
    problem = call.problem
    has_sides = isinstance(spec.window, tuple) and spec.window != (NO_LIMIT, NO_LIMIT)
    is_unstated = spec.query_offset is None and spec.compressed_key is None
    if not ((spec.is_causal or has_sides) and is_unstated and problem.num_rows != problem.num_keys):
        return ()
    return (
        f"The queries ({problem.num_rows:,}) and keys ({problem.num_keys:,}) differ in number, and "
        "no query_offset is given, so the first query stands on the first key, as in SDPA. "
        "FlashAttention aligns at the end: pass query_offset='end' for that, or 0 for this.",
    )


class FeatureCoverage:
    """Tracks which requested features change the result, over the scans of one call."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._is_exercised: dict[str, bool] = {}

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(name for name, is_exercised in self._is_exercised.items() if not is_exercised)

    def observe(self, scan: Scan) -> None:
        """Mark each feature whose absence moves a row past its budget, in a sample of rows."""
        problem = scan.problem
        if not scan.num_checked or scan.nan_without_keys is not None:
            return
        remaining = {
            name: without
            for name, without in _without_each_feature(problem, self._spec).items()
            if not self._is_exercised.setdefault(name, False)
        }
        counts = {min(size, len(scan.rows)) for size in _COVERAGE_ROWS}
        for count in sorted(counts):
            places = evenly_spaced(len(scan.rows), count)
            for batch in range(problem.batch_size):
                if not remaining:
                    return
                comparison = scan.compare(problem.cells(batch, scan.rows[places]))
                for name, without in list(remaining.items()):
                    if _differs(comparison, without):
                        self._is_exercised[name] = True
                        del remaining[name]


def _differs(comparison: CellComparison, other: Problem) -> bool:
    shift = distance(comparison.against(other).expected, comparison.expected)
    return bool((shift > comparison.tight)[comparison.checkable].any())


def _without_each_feature(problem: Problem, spec: AttentionSpec) -> dict[str, Problem]:
    """Map each requested feature to the problem that results from ignoring it."""
    without = {}
    if problem.attn_mask is not None:
        without[problem.mask_name] = replace(problem, attn_mask=None)
    # A lone query that is asked to stand on the last key has no later key, whatever the input.
    is_at_end = spec.query_offset == END or (spec.is_ragged and spec.query_offset is None)
    if spec.is_causal and not (is_at_end and problem.num_rows == 1):
        without["is_causal"] = replace(problem, is_causal=False)
    if problem.query_offset and spec.query_offset is not None:
        without["query_offset"] = replace(problem, query_offset=0)
    if problem.window is not None or problem.lookahead is not None:
        without["window"] = problem.without_window()
    if problem.score_mod is not None:
        without["score_mod"] = replace(problem, score_mod=None)
    if problem.softcap is not None:
        without["softcap"] = replace(problem, softcap=None)
    if problem.sinks is not None:
        without["sinks"] = replace(problem, sinks=None)
    if problem.alibi_slopes is not None:
        without["alibi_slopes"] = replace(problem, alibi_slopes=None)
    if problem.seq_lens is not None:
        without["seq_lens"] = replace(problem, seq_lens=None)
    if problem.key_indices is not None:
        without["key_indices"] = replace(problem, key_indices=None)
    default_scale = problem.head_size**-0.5
    if abs(problem.scale / default_scale - 1) > 1e-6:
        without["scale"] = replace(problem, scale=default_scale)
    tiled = problem.tiled_kv_heads()
    if tiled is not None:
        without["grouped queries"] = replace(problem, kv_heads=tiled)
    return without
