"""Makes a `Finding` of judged rows, with sentences on how wrong they are and where."""

from collections.abc import Sequence

from torch import Tensor

from vllm_toy.oracle.finding import Diagnosis, Finding, Verdict
from vllm_toy.oracle.modules.judge import Thresholds
from vllm_toy.oracle.modules.row_errors import RowErrors, median
from vllm_toy.oracle.wording import spans
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import Formats

_NAMED_REQUESTS = 3


def finding_of(
    errors: RowErrors,
    diagnosis: Diagnosis,
    thresholds: Thresholds,
    formats: Formats,
    more: Sequence[str] = (),
) -> Finding:
    """Sum up judged rows. Rows that could not have failed do not pass."""
    if not len(errors):
        return no_rows(formats, more)
    if diagnosis.verdict == Verdict.ROUNDING and not errors.could_fail():
        diagnosis = Diagnosis(Verdict.UNCHECKED)
        more = (f"Not checked: {too_wide(errors)}.", *more)
    relative_error = errors.error.norm() / errors.size.norm()
    return Finding(
        verdict=diagnosis.verdict,
        causes=diagnosis.causes,
        max_abs_error=float(errors.max_abs_error.max()),
        relative_error=float(relative_error.nan_to_num(0.0, float("inf"))),
        budget_ratio=float(errors.ratio().max()) / thresholds.row,
        evidence=(*diagnosis.evidence, *more),
        rows=len(errors),
        dtype=allowed_noise(formats),
    )


def no_rows(formats: Formats, evidence: Sequence[str] = ()) -> Finding:
    return Finding(Verdict.UNCHECKED, evidence=tuple(evidence), dtype=allowed_noise(formats))


def unchecked(why: str) -> Finding:
    return Finding(Verdict.UNCHECKED, evidence=(f"Not checked: {why}.",))


def too_wide(errors: RowErrors) -> str:
    return f"rounding alone moves a row by {errors.typical_noise():.0%}, so no error could show"


def excuses(num_excused: int) -> list[str]:
    if not num_excused:
        return []
    return [f"Other experts, within the router's rounding, explain {num_excused:,} of the rows."]


def phases_of(is_decode: Tensor) -> tuple[str, ...]:
    return tuple("decode" if flag else "prefill" for flag in is_decode.unique())


def how_wrong(errors: RowErrors, wrong: Tensor, unit: str = "rows") -> str:
    failed = errors[wrong]
    relative = float(median(failed.relative_error()))
    size = f"{relative:.1%}" if relative >= 0.001 else f"{100 * relative:.1g}%"
    return (
        f"{len(failed):,} of {len(errors):,} {unit} are wrong, "
        f"in {' and '.join(phases_of(failed.is_decode))}: typically by {size}, "
        f"which is {median(errors.ratio(), wrong):.3g} times their noise."
    )


def where(errors: RowErrors, wrong: Tensor, requests: Sequence[str] = ()) -> list[str]:
    """Say how wrong the rows are, and which. `requests` are the names, by number."""
    failed = errors[wrong]
    return [how_wrong(errors, wrong), which_rows(failed.request, failed.position, requests)]


def which_rows(request: Tensor, position: Tensor, names: Sequence[str] = ()) -> str:
    """Word the rows that these two `[rows]` place. `names` are the requests', by number."""
    numbers = request.unique().tolist()
    places = []
    for number in numbers[:_NAMED_REQUESTS]:
        positions = spans(position[request == number].unique().tolist())
        places.append(f"{positions} of {names[number]}" if names else positions)
    if len(numbers) > _NAMED_REQUESTS:
        places.append(f"and others in {len(numbers) - _NAMED_REQUESTS} more requests")
    return f"Rows: {'; '.join(places)}."
