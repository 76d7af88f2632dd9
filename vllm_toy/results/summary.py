"""Sums up a trace by layer, in memory that does not grow with the number of findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_toy.oracle.finding import HEALTH, Finding, Verdict, worst_of
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.audit import (
    Audit,
    RequestAudit,
    of_an_idle_reference,
    of_idle_replicas,
    of_ranks,
    of_references,
)
from vllm_toy.results.report import Counters, Outcome, PartResult, Report, conclude
from vllm_toy.results.request_ids import RequestFilter
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.results.totals import (
    FailureGroup,
    FailureGroups,
    Heads,
    ReachTotals,
    UnknownOp,
    skipped_ops,
    unknown_failures,
)
from vllm_toy.results.whole_model import PartSummary, WholeModel
from vllm_toy.trace import liveness
from vllm_toy.trace.launches import newest_start
from vllm_toy.trace.parts import PartFailure
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import Layer, Manifest, Phase, Record, Skip, Stage, Status, running_order
from vllm_toy.trace.unknown_ops import UnknownRecord

# A sampled check sees a few heads, and one such head is normal. All of a layer's are not.
_ONLY_IF_EVERYWHERE = ("dead_query", "dead_key", "dead_value", "many_zeros", "uniform_attention")
# Every call of a layer has these or none has, so its checks can be counted against each other.
_FEATURES_OF_A_LAYER = ("window", "softcap", "sinks", "alibi_slopes", "rotation", "image_mask")


@dataclass
class LayerSummary:
    model: str
    layer: Layer
    num_heads: int = 0  # Over all ranks.
    has_run: bool = True  # As far as the trace can tell.
    rows: int = 0
    from_cache: int = 0
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    checks_by_op: Counter[Stage] = field(default_factory=Counter)
    phases: Counter[Phase] = field(default_factory=Counter)  # Checks of the layer's output only.
    head_ratios: dict[int, float] = field(default_factory=dict)  # By global head.
    heads: Heads = field(default_factory=Heads)  # Empty, unless the summary is by head.
    _failures: FailureGroups[Record] = field(default_factory=FailureGroups)
    _flags: Counter[str] = field(default_factory=Counter)
    _idle_features: Counter[tuple[Stage, str]] = field(default_factory=Counter)

    def add(self, record: Record) -> None:
        finding = record.finding
        self.verdicts[finding.verdict] += 1
        for flag in finding.health:
            self._flags[flag] += 1
        if finding.verdict == Verdict.UNCHECKED:
            return
        self.rows += finding.rows
        self.from_cache += record.history == "cache"
        self.checks_by_op[record.stage] += 1
        for feature in finding.not_exercised:
            self._idle_features[record.stage, feature] += 1
        if OPS[record.stage].is_layer_output:
            self.phases[record.phase] += 1
        ratios = self.head_ratios
        for head, ratio in enumerate(finding.head_ratios, record.first_head):
            if ratio > ratios.get(head, -1):
                ratios[head] = ratio
        if record.failed:
            self._add_failure(record)

    def _add_failure(self, record: Record) -> None:
        failure = self._failures.add(record.finding, record)
        if record.case and not failure.example.case:
            failure.example = record

    @property
    def checks(self) -> int:
        return self.checks_by_op.total()

    @property
    def verdict(self) -> Verdict:
        return worst_of(self.verdicts)

    @property
    def budget_ratio(self) -> float:
        return max(self.head_ratios.values(), default=0.0)

    @property
    def inner_ops(self) -> list[Stage]:
        """The ops that were checked on the way to the layer's output."""
        checked = [op for op in OPS.values() if self.checks_by_op[op.name]]
        return [op.name for op in checked if not op.is_layer_output]

    @property
    def not_exercised(self) -> list[str]:
        """Features that no check could tell from their absence."""
        return [
            feature
            for (op, feature), count in self._idle_features.items()
            if feature in _FEATURES_OF_A_LAYER and count >= self.checks_by_op[op]
        ]

    @property
    def failures(self) -> list[FailureGroup[Record]]:
        """The most urgent first."""
        return self._failures.by_urgency()

    @property
    def kinds(self) -> set[tuple[Verdict, str]]:
        return self._failures.kinds

    @property
    def causes(self) -> list[str]:
        return self._failures.causes

    @property
    def health(self) -> list[str]:
        needed = dict.fromkeys(_ONLY_IF_EVERYWHERE, max(1, self.phases.total()))
        return [flag for flag in HEALTH if self._flags[flag] >= needed.get(flag, 1)]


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
    """What a summary of a single request knows besides. That summary's own counters are empty."""

    ids: RequestFilter
    server: Status  # The counters of all requests.


@dataclass
class Summary:
    manifests: list[Manifest]
    layers: list[LayerSummary]
    status: Status
    unknown_ops: dict[Stage, UnknownOp]
    gaps: list[Skipped]
    copies: tuple[str, ...]
    whole_model: WholeModel
    reach: ReachTotals
    losses: list[Skipped]  # What was to be checked and was lost.
    request: OneRequest | None = None
    newest: "Summary | None" = None  # Of the newest start alone, if there are several.

    @property
    def current(self) -> "Summary":
        """What a pass rests on."""
        return self.newest or self

    def is_from_an_earlier_start(
        self,
        owner: LayerSummary | PartSummary,
        failure: FailureGroup[Record] | FailureGroup[PartFailure],
    ) -> bool:
        """Whether the newest start has no such failure in this layer or part."""
        if self.newest is None:
            return False
        if isinstance(owner, PartSummary):
            parts = self.newest.parts
            same = [x.kinds for x in parts if (x.model, x.name) == (owner.model, owner.name)]
        else:
            place = (owner.model, owner.layer.name)
            same = [x.kinds for x in self.newest.layers if (x.model, x.layer.name) == place]
        return not any((failure.verdict, failure.cause) in kinds for kinds in same)

    @property
    def parts(self) -> list[PartSummary]:
        """In the order of the forward pass, model by model."""
        return self.whole_model.parts

    @property
    def layers_that_ran(self) -> list[LayerSummary]:
        return [layer for layer in self.layers if layer.has_run]

    @property
    def results(self) -> Report:
        return Report(
            layers=tuple(
                PartResult(x.layer.name, x.layer.kind, Finding(x.verdict))
                for x in self.layers_that_ran
            ),
            parts=tuple(PartResult(x.name, x.kind, Finding(x.verdict)) for x in self.parts),
            unchecked=(*self.losses, *skipped_ops(self.unknown_ops), *self.gaps),
            counters=Counters.of(self.status, self.checks, unknown_failures(self.unknown_ops)),
            newest=self.newest.results if self.newest else None,
        )

    @property
    def outcome(self) -> Outcome:
        """For callers that have no flags to pass to `conclude`."""
        return conclude(self.results)

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    @property
    def checks(self) -> int:
        return sum(layer.checks for layer in self.layers)

    @property
    def checks_from_cache(self) -> int:
        return sum(layer.from_cache for layer in self.layers)

    @property
    def checks_without_rows(self) -> int:
        return sum(layer.verdicts[Verdict.UNCHECKED] for layer in self.layers)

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


def _got_no_image(tower: list[LayerSummary], status: Status) -> bool:
    """A tower's first call is always checked. If that left no trace, there was no such call."""
    lost = status.dropped + status.unrecorded + status.errors
    may_have_missed_it = lost or status.skipped.get(Skip.NOT_CALLED)
    is_watched = any(not each.layer.unchecked for each in tower)
    return is_watched and not may_have_missed_it and not any(each.verdicts for each in tower)


def summarise(trace: Trace, by_head: bool = False, request: str | None = None) -> Summary:
    """`by_head` also fills each layer's `heads`, which takes longer.

    With `request`, only the checks of the request that its client knows by that id count.
    """
    silent = [
        Skipped.missing(
            f"whatever the running worker of {run.path} found since it last could write", True
        )
        for run in trace.runs
        if not run.manifest.is_starting and liveness.has_fallen_silent(run.path)
    ]
    summary = _of_runs(trace, by_head, request, silent)
    newest = newest_start(trace.runs)
    if len(newest) == len(trace.runs):
        return summary
    # Another server may share the directory.
    serving = [
        run
        for run in trace.runs
        if request is None and run not in newest and liveness.is_running(run.path, run.manifest)
    ]
    lost = [Skipped(Reason.EARLIER_START, x.what, x.sentence) for x in of_references(serving)]
    alone = _of_runs(replace(trace, runs=tuple(newest)), False, request)
    return replace(summary, losses=lost, newest=alone)


def _of_runs(
    trace: Trace, by_head: bool, request: str | None, gaps: Sequence[Skipped] = ()
) -> Summary:
    """Its losses are right only if the runs are of one start."""
    ids = None if request is None else RequestFilter(request)
    of_request = None if ids is None else RequestAudit(ids)
    with_checks: dict[Path, WorkerRun] = {}
    by_model: dict[str, dict[str, LayerSummary]] = defaultdict(dict)
    unknown_ops: dict[Stage, UnknownOp] = defaultdict(UnknownOp)
    audit = Audit(trace)
    whole_model = WholeModel.of(trace, audit, ids)
    reach = whole_model.reach
    for run in trace.runs:
        model = run.manifest.model
        layers = by_model[model]
        for layer in run.manifest.layers:
            summary = layers.setdefault(layer.name, LayerSummary(model, layer))
            # A rank whose files were not copied in shows as heads without checks.
            heads_to_here = layer.first_head + layer.num_heads
            summary.num_heads = max(summary.num_heads, layer.total_heads, heads_to_here)
        for record in audit.records(run):
            if ids is not None and not any(name in ids for name in record.speaks_for):
                continue
            if isinstance(record, UnknownRecord):
                unknown_ops[record.stage].add(record)
                continue
            summary = layers[record.layer]
            summary.add(record)
            reach.add_record(record)
            with_checks[run.path] = run
            if by_head:
                summary.heads.add(record)
            if of_request is not None:
                of_request.add(record)
        if of_request is not None:
            of_request.read_plans(run)
    has_images = of_request is not None and of_request.has_images
    status = Status.total(run.status for run in trace.runs)
    ordered = []
    for layers in by_model.values():
        tower = [each for each in layers.values() if each.layer.kind == "vision"]
        if not has_images and _got_no_image(tower, status if ids is None else Status()):
            for each in tower:
                each.has_run = False
        ordered += sorted(
            layers.values(), key=lambda each: running_order(each.layer.kind, each.layer.index)
        )
    manifests = [run.manifest for run in trace.runs]
    if of_request is None:
        lost = [
            *of_ranks(trace.runs, {run.manifest.rank for run in with_checks.values()}),
            *_lost_whole_model(trace.runs, whole_model, list(with_checks.values())),
        ]
    else:
        lost = list(of_request.losses(trace.runs, whole_model.tokens))
        if not whole_model.parts_checked:
            lost += of_request.without_parts(trace.runs)
            if why := of_request.why_left_out:
                whole_model.reasons.append(f"this request's tokens were left out: {why}")
    whole = Summary(
        manifests=manifests,
        layers=ordered,
        status=status,
        unknown_ops=dict(unknown_ops),
        gaps=[*gaps, *audit.gaps],
        copies=trace.copies,
        whole_model=whole_model,
        reach=reach,
        losses=list(dict.fromkeys(lost)),
    )
    return whole if ids is None else _of_one_request(whole, ids)


def _lost_whole_model(
    runs: Sequence[WorkerRun], whole_model: WholeModel, with_checks: Sequence[WorkerRun]
) -> Iterator[Skipped]:
    ended = list(of_references(runs))
    if ended:
        yield from ended
    elif whole_model.parts_checked or any(run.status.part_unrecorded for run in runs):
        yield from of_idle_replicas(with_checks)
    else:
        yield from of_an_idle_reference(runs)


def _of_one_request(summary: Summary, ids: RequestFilter) -> Summary:
    """Counters name no request, so a failure that only they hold may be this one's or not."""
    ids.require_one_request()
    server = summary.status
    gaps = list(summary.gaps)
    if server.failures and (gaps or server.unrecorded or server.part_unrecorded):
        description = "some of the trace, in which a failure of this request may have been"
        gaps.append(Skipped.missing(description, may_hide_a_failure=True))
    return replace(summary, status=Status(), gaps=gaps, request=OneRequest(ids, server))
