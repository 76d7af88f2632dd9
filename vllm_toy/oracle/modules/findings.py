"""From judged rows to a `Finding`, and to words on where they are wrong."""

from collections.abc import Sequence

from torch import Tensor

from vllm_toy.oracle.finding import Diagnosis, Finding, Verdict
from vllm_toy.oracle.modules.rows import ROW_LIMIT, Rows
from vllm_toy.oracle.wording import spans
from vllm_toy.oracle.modules.row_errors import ROW_LIMIT, Rows
from vllm_toy.oracle.pattern import spans

_NAMED_REQUESTS = 3


def finding_of(rows: Rows, diagnosis: Diagnosis, dtype: str, more: Sequence[str] = ()) -> Finding:
    """`dtype` is the noise that was allowed. Rows that could not have failed do not pass."""
    if not len(rows):
        return Finding(Verdict.UNCHECKED, evidence=tuple(more), dtype=dtype)
    if diagnosis.verdict == Verdict.ROUNDING and not rows.could_fail():
        diagnosis = Diagnosis(Verdict.UNCHECKED)
        more = (f"Not checked: {too_wide(rows)}.", *more)
    return Finding(
        verdict=diagnosis.verdict,
        causes=diagnosis.causes,
        max_abs_error=float(rows.max_abs_error.max()),
        relative_error=float((rows.error.norm() / rows.size.norm()).nan_to_num(0.0, float("inf"))),
        budget_ratio=float(rows.ratio().max()) / ROW_LIMIT,
        evidence=(*diagnosis.evidence, *more),
        rows=len(rows),
        dtype=dtype,
    )


def too_wide(rows: Rows) -> str:
    return f"rounding alone moves a row by {rows.typical_noise():.0%}, so no error could show"


def excuses(num_excused: int) -> list[str]:
    if not num_excused:
        return []
    return [f"Other experts, within the router's rounding, explain {num_excused:,} of the rows."]


def phases_of(rows: Rows) -> tuple[str, ...]:
    return tuple("decode" if flag else "prefill" for flag in rows.is_decode.unique())


def where(rows: Rows, wrong: Tensor, requests: Sequence[str] = ()) -> list[str]:
    """`requests` names them by their numbers."""
    ratio = rows.ratio()[wrong]
    failed = rows[wrong]
    relative = (failed.error / failed.size).median()
    size = (
        f"{len(failed):,} of {len(rows):,} rows are wrong, in {' and '.join(phases_of(failed))}: "
        f"typically by {relative:.1%}, which is {ratio.median():.3g} times their noise."
    )
    numbers = failed.request.unique().tolist()
    places = []
    for number in numbers[:_NAMED_REQUESTS]:
        positions = spans(failed.position[failed.request == number].unique().tolist())
        places.append(f"{positions} of {requests[number]}" if requests else positions)
    if len(numbers) > _NAMED_REQUESTS:
        places.append(f"and others in {len(numbers) - _NAMED_REQUESTS} more requests")
    return [size, f"Rows: {'; '.join(places)}."]
