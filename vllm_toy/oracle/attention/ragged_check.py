"""Judges a packed or paged call a sequence at a time, and merges the findings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.advice import FeatureCoverage
from vllm_toy.oracle.attention.call import CacheContents, chosen_rows, read_lse, read_output
from vllm_toy.oracle.attention.comparison.health import merged_flags
from vllm_toy.oracle.attention.comparison.scan import Scan, first_beyond_coarse, relative_error
from vllm_toy.oracle.attention.measurement import MeasuredCall
from vllm_toy.oracle.attention.problem import Tensors
from vllm_toy.oracle.attention.ragged_call import (
    QuerySpan,
    RaggedCall,
    RaggedSequence,
    build_ragged_call,
)
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import JUST_ROUNDING, OF_EMPTY_TENSORS, Finding, Location, Verdict
from vllm_toy.oracle.op import Progress
from vllm_toy.oracle.wording import numbered

_OTHER_LAYOUT = {"BLHD": "BHLD", "BHLD": "BLHD"}


class _MeasuredSequence(NamedTuple):
    sequence: RaggedSequence
    measurement: MeasuredCall


@dataclass(frozen=True)
class _SequenceResult:
    """The figures that are kept of a sequence once its gathered keys are freed."""

    number: int
    place: QuerySpan
    num_keys: int
    finding: Finding
    error_squares: float
    expected_squares: float


class _FailingSequence(NamedTuple):
    """A sequence whose output lies outside the tight budget."""

    measured: _MeasuredSequence
    is_proven_bug: bool

    @property
    def rank(self) -> tuple[bool, float]:
        return self.is_proven_bug, float(self.measured.measurement.scan.ratio.max())


def examine_sequences(tensors: Tensors, spec: AttentionSpec, progress: Progress | None) -> Finding:
    """Measure every sequence, diagnose only the worst one, and return the call's finding."""
    ragged = build_ragged_call(tensors.query, tensors.key, tensors.value, spec)
    results: dict[int, _SequenceResult] = {}
    failing: _FailingSequence | None = None
    coverage = FeatureCoverage(spec)
    for measured in _measure(ragged, tensors.output, progress):
        sequence, measurement = measured
        scan = measurement.scan
        results[sequence.number] = _result(measured, measurement.finding(JUST_ROUNDING))
        if not scan.is_within_budget:
            failing = _worse(failing, measured)
        if failing is None or not failing.is_proven_bug:
            coverage.observe(scan)
    if not results:
        return OF_EMPTY_TENSORS

    if failing is not None:
        sequence, measurement = failing.measured
        others = _peer_scans(sequence, ragged, tensors.output)
        found = measurement.finding(measurement.diagnose_output(CacheContents(), others))
        results[sequence.number] = _result(failing.measured, measurement.with_dtype_advice(found))
    finding = _merged(list(results.values()), ragged)
    if finding.verdict == Verdict.BUG:
        return finding if failing is None else _or_other_layout(finding, tensors, ragged)
    return replace(finding, not_exercised=coverage.missing)


def _peer_scans(failing: RaggedSequence, ragged: RaggedCall, output: object) -> Iterator[Scan]:
    """Lazily measure the other sequences that have as many queries as `failing`.

    One call may send prefill and decode to different kernels, so sequences of another length say
    nothing about this one's kernel.
    """

    def is_alike(place: QuerySpan) -> bool:
        return place != failing.place and place.num_rows == failing.place.num_rows

    return (measured.measurement.scan for measured in _measure(ragged, output, None, is_alike))


def _measure(
    ragged: RaggedCall,
    output: object,
    progress: Progress | None,
    is_wanted: Callable[[QuerySpan], bool] = lambda place: True,
) -> Iterator[_MeasuredSequence]:
    spec = ragged.spec
    shape = ragged.output_shape
    output = read_output(output, shape, ragged.layout).to(ragged.query.device)
    lse = None if spec.lse is None else read_lse(spec.lse, shape[:3], ragged.layout)
    if not output.numel():
        return
    rows = chosen_rows(spec, ragged.row_runs)
    batch, num_heads = shape[:2]
    num_done = 0

    def report(done: int, _total: int) -> None:
        if progress is not None:
            progress(num_done + done, batch * num_heads * len(rows))

    for sequence in ragged.sequences(rows):
        place = sequence.place
        if not is_wanted(place):
            continue
        own_rows = place.own_rows(rows)
        own_lse = None if lse is None else place.of(lse)
        taken = MeasuredCall.take(sequence.call, place.of(output), own_lse, own_rows, report)
        yield _MeasuredSequence(sequence, taken)
        num_done += num_heads * len(own_rows)


def _worse(failing: _FailingSequence | None, measured: _MeasuredSequence) -> _FailingSequence:
    """The sequence to diagnose: a proven bug comes first, then the larger error."""
    best_case = _FailingSequence(measured, is_proven_bug=True)
    if failing is not None and failing.rank >= best_case.rank:
        return failing
    candidate = _FailingSequence(
        measured, first_beyond_coarse(measured.measurement.scan) is not None
    )
    return candidate if failing is None or candidate.rank > failing.rank else failing


def _result(measured: _MeasuredSequence, finding: Finding) -> _SequenceResult:
    sequence, measurement = measured
    scan = measurement.scan
    return _SequenceResult(
        number=sequence.number,
        place=sequence.place,
        num_keys=sequence.num_keys,
        finding=finding,
        error_squares=scan.error_squares,
        expected_squares=scan.expected_squares,
    )


def _merged(results: list[_SequenceResult], ragged: RaggedCall) -> Finding:
    """One finding with the worst sequence's verdict and causes, and the figures of all."""
    findings = [result.finding for result in results]
    worst = max(results, key=lambda t: (t.finding.verdict.severity, t.finding.budget_ratio))
    rows = sum(finding.rows for finding in findings)
    without_keys = sum(finding.rows_without_keys for finding in findings)
    non_finite = sum(finding.rows_non_finite for finding in findings)
    with_several_keys = [result.finding.health for result in results if result.num_keys > 1]
    merged = replace(
        worst.finding,
        health=merged_flags([finding.health for finding in findings], with_several_keys),
        rows=rows,
        rows_not_sampled=ragged.query.shape[:3].numel() - rows - without_keys - non_finite,
        rows_without_keys=without_keys,
        rows_non_finite=non_finite,
    )
    if merged.worst is None:
        return merged

    head_ratios = torch.tensor([f.head_ratios for f in findings if f.rows], dtype=torch.float64)
    where = _where(worst, results, ragged) if merged.causes else ()
    return replace(
        merged,
        evidence=(*where, *merged.evidence),
        worst=Location(
            worst.place.batch, merged.worst.head, worst.place.first_row + merged.worst.row
        ),
        head_ratios=tuple(head_ratios.amax(dim=0).tolist()),
        max_abs_error=max(finding.max_abs_error for finding in findings),
        relative_error=relative_error(
            sum(result.error_squares for result in results),
            sum(result.expected_squares for result in results),
        ),
    )


def _where(
    worst: _SequenceResult, results: list[_SequenceResult], ragged: RaggedCall
) -> tuple[str, ...]:
    """Sentences that name the diagnosed sequence, and the others that failed."""
    place = worst.place
    queries = "1 query" if place.num_rows == 1 else f"{place.num_rows:,} queries"
    if len(ragged.query) == 1 and len(ragged.places) > 1:
        queries += f" from packed row {place.first_row}"
    keys = "1 key" if worst.num_keys == 1 else f"{worst.num_keys:,} keys"
    first = (
        f"In sequence {worst.number} of {len(ragged.places)} ({queries}, {keys}), "
        "counting rows and keys from its start:"
    )
    others = [t.number for t in results if t is not worst and t.finding.budget_ratio > 1]
    if not others:
        return (first,)
    return (f"Also outside the budget, and not diagnosed: {numbered('sequence', others)}.", first)


def _or_other_layout(finding: Finding, tensors: Tensors, ragged: RaggedCall) -> Finding:
    """Name the layout as the cause if swapping `BLHD` and `BHLD` makes the output right."""
    layout = _OTHER_LAYOUT.get(ragged.layout)
    if layout is None or ragged.spec.has_functions:
        return finding
    spec = replace(ragged.spec, layout=layout, lse=None, rows=None, max_rows=32)
    try:
        other = build_ragged_call(tensors.query, tensors.key, tensors.value, spec)
        for measured in _measure(other, tensors.output, None):
            scan = measured.measurement.scan
            if not scan.is_within_budget or scan.nan_without_keys is not None:
                return finding
    except InputError:
        return finding
    evidence = (
        f"Cause: the tensors are [{', '.join(layout)}], not [{', '.join(ragged.layout)}]. "
        f"Pass layout={layout!r} (--layout {layout})."
    )
    return replace(finding, causes=("layout",), evidence=(evidence,))
