"""Joins the report on an engine as configured with that on a second, eager one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import EAGER, PartResult, Report, joined_parts
from vllm_toy.results.skipped import Reason, Skipped

_ALIKE = 0.5  # Two engines with the same noise have errors within this ratio.


def with_eager_report(configured: Report, eager: Report, change: str) -> Report:
    """Keep the first engine's outputs, and give each part the worse of its two verdicts.

    `change` says how the second engine's flags differ.
    """
    if not any(part.is_in_the_model for part in eager.parts):
        why = "; ".join(gap.why for gap in eager.unchecked)
        return without_eager_report(configured, change, f"gave none: {why}")
    second = [replace(part, engines=part.engines and (EAGER,)) for part in eager.parts]
    parts = joined_parts(second, _without_near_misses(configured.parts, second))
    gaps = [*map(_as_shown_in_eager_mode, configured.unchecked), *eager.unchecked]
    if not configured.parts_checked and _says_nothing(configured.outputs, eager.outputs):
        why = "the logprobs are all that it shows, and this model's are too noisy to judge"
        gaps.append(Skipped(Reason.ENGINE_TOO_NOISY, "the engine as configured", why))
        outputs = replace(configured.outputs, verdict=Verdict.UNCHECKED, causes=())
        requests = tuple(replace(x, verdict=Verdict.UNCHECKED) for x in configured.requests)
        configured = replace(configured, outputs=outputs, requests=requests)
    is_only_eager_wrong = Verdict.BUG == eager.outputs.verdict != configured.outputs.verdict
    if is_only_eager_wrong and eager.first is None:
        why = "its outputs are wrong, and no part explains that"
        gaps.append(Skipped(Reason.UNEXPLAINED_OUTPUTS, "the second engine", why))
    notes = (*configured.notes, *_notes(configured, eager, parts, change))
    return replace(configured, parts=tuple(parts), unchecked=(), notes=notes).with_skipped(gaps)


def without_eager_report(configured: Report, change: str, why: str) -> Report:
    """Bar a pass, since the run set out to check the parts in a second engine too."""
    what = "some of the parts" if configured.parts_checked else "the parts"
    gap = Skipped(Reason.PARTS_LOST, what, f"a second engine ({change}) {why}")
    return configured.with_skipped([gap])


def _as_shown_in_eager_mode(gap: Skipped) -> Skipped:
    return replace(gap, reason=Reason.ONLY_EAGER) if gap.reason == Reason.PARTS_HIDDEN else gap


def _without_near_misses(
    configured: Sequence[PartResult], eager: Sequence[PartResult]
) -> Iterator[PartResult]:
    """Drop the blame on a neighbour of a part that is wrong in the eager engine.

    A token's path shows only between which kernels a fault lies, so the two are one fault.
    """
    layers = list(dict.fromkeys(part.layer for part in eager if part.layer))
    places: dict[str, int] = {}
    place = -1
    for part in eager:  # What follows the last layer counts with it.
        place = places[part.name] = layers.index(part.layer) if part.layer else place
    wrong = {part.name for part in eager if part.verdict == Verdict.BUG}
    near = {places[name] + step for name in wrong for step in (-1, 0, 1)}
    for part in configured:
        if part.verdict != Verdict.BUG or part.name in wrong or places.get(part.name) not in near:
            yield part


def _notes(
    configured: Report, eager: Report, parts: Sequence[PartResult], change: str
) -> Iterator[str]:
    only = sum(part.engines == (EAGER,) for part in parts)
    if only == len(parts):
        yield f"The parts are those of a second engine ({change})."
    else:
        alone = f", and {only:,} of their verdicts are about that one alone" if only else ""
        yield f"A second engine ({change}) ran the parts too{alone}."
    is_wrong = configured.outputs.verdict == Verdict.BUG
    if configured.first is not None and eager.verdict == Verdict.ROUNDING:
        yield "It is right throughout, so the fault depends on what that turns off."
    elif is_wrong and eager.outputs.verdict == Verdict.ROUNDING:
        yield "Its outputs are right, so the fault depends on what that turns off."
    elif eager.outputs.verdict == Verdict.BUG:
        unlike = ", unlike those of the engine as configured"
        yield f"Its outputs are wrong{' too' if is_wrong else unlike}."


def _says_nothing(configured: Finding, eager: Finding) -> bool:
    """Whether the configured engine's logprobs are as noisy as those that right parts give."""
    if configured.verdict == Verdict.BUG and set(configured.causes) <= {"gain"}:
        return eager.verdict == Verdict.UNCHECKED and eager.relative_error > (
            _ALIKE * configured.relative_error
        )
    return configured.verdict == Verdict.UNCHECKED
