"""Sums up a trace by layer, in memory that does not grow with the number of findings."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.audit import (
    Audit,
    RequestAudit,
    of_an_idle_reference,
    of_idle_replicas,
    of_ranks,
    of_references,
)
from vllm_toy.results.report import Report
from vllm_toy.results.request_ids import RequestFilter
from vllm_toy.results.sampler import SamplerTotals
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.results.totals import (
    FailureGroup,
    LayerSummary,
    PartSummary,
    ReachTotals,
    UnknownOp,
)
from vllm_toy.results.trace_report import report_of
from vllm_toy.results.whole_model import WholeModel
from vllm_toy.trace.parts import PartFailure
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.run import WorkerRun, has_fallen_silent, is_running, newest_start
from vllm_toy.trace.schema import (
    TOWER_INPUTS,
    Manifest,
    Phase,
    Record,
    Skip,
    Stage,
    Status,
    UnknownRecord,
    running_order,
)


@dataclass(frozen=True)
class Coverage:
    layers: int
    layers_checked: int
    heads: int
    heads_checked: int
    phases: set[Phase]
    inner_ops: set[Stage]


@dataclass(frozen=True)
class OneRequest:
    """The request that a summary is limited to. That summary's own counters are empty."""

    ids: RequestFilter
    server: Status  # The counters of all requests.


@dataclass
class Summary:
    """The totals of a trace, from which its `report` is made."""

    manifests: list[Manifest]
    layers: list[LayerSummary]
    status: Status
    unknown_ops: dict[Stage, UnknownOp]
    gaps: list[Skipped]
    copies: tuple[str, ...]
    whole_model: WholeModel
    sampler: SamplerTotals
    reach: ReachTotals
    losses: list[Skipped]  # What was to be checked and was lost.
    request: OneRequest | None = None
    newest: "Summary | None" = None  # Of the newest start alone, if there are several.

    @property
    def current(self) -> "Summary":
        """The summary of the newest start, on which a pass rests."""
        return self.newest or self

    def is_from_an_earlier_start(
        self,
        owner: LayerSummary | PartSummary,
        failure: FailureGroup[Record] | FailureGroup[PartFailure],
    ) -> bool:
        """Whether the newest start has no such failure in this layer or part."""
        if self.newest is None:
            return False
        alike = self.newest.parts if isinstance(owner, PartSummary) else self.newest.layers
        same = [each for each in alike if (each.model, each.name) == (owner.model, owner.name)]
        kinds = {(group.verdict, group.cause) for each in same for group in each.failures}
        return (failure.verdict, failure.cause) not in kinds

    @property
    def parts(self) -> list[PartSummary]:
        """The whole model's parts in the order of the forward pass, and then the sampler."""
        return self.whole_model.parts + self.sampler.parts

    @property
    def layers_that_ran(self) -> list[LayerSummary]:
        return [layer for layer in self.layers if layer.has_run]

    @functools.cached_property
    def report(self) -> Report:
        return report_of(self)

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def checks(self) -> int:
        return sum(layer.checks for layer in self.layers)

    @property
    def rows(self) -> int:
        return sum(layer.rows for layer in self.layers)

    @property
    def coverage(self) -> Coverage:
        checked = [layer for layer in self.layers if layer.checks]
        ran = self.layers_that_ran
        return Coverage(
            layers=len(ran),
            layers_checked=len(checked),
            heads=sum(layer.num_heads for layer in ran),
            heads_checked=sum(len(layer.head_ratios) for layer in checked),
            phases={phase for layer in checked for phase in layer.phases},
            inner_ops={op for layer in checked for op in layer.inner_ops},
        )

    @property
    def designs(self) -> Counter[str]:
        """Each back end's known coarseness, and the number of layers that it applies to."""
        return Counter(each.layer.design for each in self.layers if each.layer.design)

    @property
    def first_unhealthy(self) -> LayerSummary | None:
        # Padding leaves rows without keys in healthy models too.
        return next((layer for layer in self.layers if set(layer.health) - {"empty_rows"}), None)

    def layers_with(self, verdict: Verdict) -> list[LayerSummary]:
        return [layer for layer in self.layers if layer.verdict == verdict]

    def parts_with(self, verdict: Verdict) -> list[PartSummary]:
        return [part for part in self.parts if part.verdict == verdict]


def summarise(trace: Trace, by_head: bool = False, request: str | None = None) -> Summary:
    """Sum up a trace. `by_head` also fills each layer's `heads`, which takes longer.

    With `request`, only the checks of the request that its client knows by that id count.
    """
    silent = [
        Skipped.missing(
            f"whatever the running worker of {run.path} found since it last could write", True
        )
        for run in trace.runs
        if not run.manifest.is_starting and has_fallen_silent(run.path)
    ]
    summary = _of_runs(trace, by_head, request, silent)
    newest = newest_start(trace.runs)
    if len(newest) == len(trace.runs):
        return summary
    # Another server may share the directory.
    serving = [
        run
        for run in trace.runs
        if request is None and run not in newest and is_running(run.path, run.manifest)
    ]
    lost = [Skipped(Reason.EARLIER_START, x.what, x.sentence) for x in of_references(serving)]
    alone = _of_runs(replace(trace, runs=tuple(newest)), False, request)
    return replace(summary, losses=lost, newest=alone)


def _of_runs(
    trace: Trace, by_head: bool, request: str | None, gaps: Sequence[Skipped] = ()
) -> Summary:
    """Read each run once. The summary's losses are right only if the runs are of one start."""
    ids = None if request is None else RequestFilter(request)
    of_request = None if ids is None else RequestAudit(ids)
    audit = Audit(trace)
    whole_model = WholeModel.of(trace, audit, ids)
    sampler = SamplerTotals.of(trace, audit, ids)
    layers = _listed_layers(trace.runs)
    unknown_ops: dict[Stage, UnknownOp] = defaultdict(UnknownOp)
    with_checks: dict[Path, WorkerRun] = {}
    for run in trace.runs:
        for record in audit.records(run):
            if ids is not None and not any(name in ids for name in record.speaks_for):
                continue
            if isinstance(record, UnknownRecord):
                unknown_ops[record.stage].add(record)
                continue
            layer = layers[run.manifest.model][record.layer]
            layer.add(record)
            whole_model.reach.add_record(record)
            with_checks[run.path] = run
            if by_head:
                layer.heads.add(record)
            if of_request is not None:
                of_request.add(record)
        if of_request is not None:
            of_request.read_plans(run)

    status = Status.total(run.status for run in trace.runs)
    if of_request is None or not of_request.has_images:
        for of_model in layers.values():
            _mark_idle_tower(of_model.values(), status if ids is None else Status())
    if of_request is None:
        lost = _lost_by_start(trace.runs, whole_model, list(with_checks.values()))
    else:
        lost = _lost_by_request(trace.runs, whole_model, of_request)
        if not whole_model.parts_checked and (why := of_request.why_left_out):
            whole_model.reasons.append(f"this request's tokens were left out: {why}")
    summary = Summary(
        manifests=[run.manifest for run in trace.runs],
        layers=[x for of_model in layers.values() for x in sorted(of_model.values(), key=_order)],
        status=status,
        unknown_ops=dict(unknown_ops),
        gaps=[*gaps, *audit.gaps],
        copies=trace.copies,
        whole_model=whole_model,
        sampler=sampler,
        reach=whole_model.reach,
        losses=list(dict.fromkeys(lost)),
    )
    return summary if ids is None else _of_one_request(summary, ids)


def _listed_layers(runs: Sequence[WorkerRun]) -> dict[str, dict[str, LayerSummary]]:
    """Start an empty summary for each layer of the manifests, by model and name."""
    by_model: dict[str, dict[str, LayerSummary]] = defaultdict(dict)
    for run in runs:
        model = run.manifest.model
        for layer in run.manifest.layers:
            summary = by_model[model].setdefault(layer.name, LayerSummary(model, layer))
            # A rank whose files were not copied in shows as heads without checks.
            heads_to_here = layer.first_head + layer.num_heads
            summary.num_heads = max(summary.num_heads, layer.total_heads, heads_to_here)
    return by_model


def _order(summary: LayerSummary) -> tuple[bool, str, int]:
    return running_order(summary.layer.kind, summary.layer.index)


def _mark_idle_tower(layers: Iterable[LayerSummary], status: Status) -> None:
    """Mark a tower that got no input. Its first call is always checked, so that would show."""
    lost = status.dropped + status.unrecorded + status.errors
    if lost or status.skipped.get(Skip.NOT_CALLED):
        return
    listed = list(layers)
    for kind in TOWER_INPUTS:
        tower = [each for each in listed if each.layer.kind == kind]
        is_watched = any(not each.layer.unchecked for each in tower)
        is_idle = is_watched and not any(each.verdicts for each in tower)
        for each in tower if is_idle else ():
            each.has_run = False


def _lost_by_request(
    runs: Sequence[WorkerRun], whole_model: WholeModel, audit: RequestAudit
) -> Iterator[Skipped]:
    yield from audit.losses(runs, whole_model.tokens)
    if not whole_model.parts_checked:
        yield from audit.without_parts(runs)


def _lost_by_start(
    runs: Sequence[WorkerRun], whole_model: WholeModel, with_checks: Sequence[WorkerRun]
) -> Iterator[Skipped]:
    yield from of_ranks(runs, {run.manifest.rank for run in with_checks})
    ended = list(of_references(runs))
    if ended:
        yield from ended
    elif whole_model.parts_checked or any(run.status.part_unrecorded for run in runs):
        yield from of_idle_replicas(with_checks)
    else:
        yield from of_an_idle_reference(runs)


def _of_one_request(summary: Summary, ids: RequestFilter) -> Summary:
    """Set the counters aside. They name no request, so a failure in them may be anyone's."""
    ids.require_one_request()
    server = summary.status
    gaps = list(summary.gaps)
    unrecorded = server.unrecorded + server.part_unrecorded + server.sampler_unrecorded
    if server.failures and (gaps or unrecorded):
        description = "some of the trace, in which a failure of this request may have been"
        gaps.append(Skipped.missing(description, may_hide_a_failure=True))
    return replace(summary, status=Status(), gaps=gaps, request=OneRequest(ids, server))
