"""Running totals of a trace's checks by layer, part and op, in memory that does not grow."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from vllm_toy.oracle.finding import HEALTH, NO_KNOWN_FAULT, Finding, Verdict, worst_of
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.heads import Heads
from vllm_toy.results.report import PartResult, Reach
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.parts import PartFailure, PartList, Pass, Token
from vllm_toy.trace.schema import Layer, Phase, Record, Stage, UnknownRecord

Example = TypeVar("Example")
# A sampled check sees a few heads, and one such head is normal. All of a layer's are not.
_ONLY_IF_EVERYWHERE = ("dead_query", "dead_key", "dead_value", "many_zeros", "uniform_attention")
# Every call of a layer has these or none has, so its checks can be counted against each other.
_FEATURES_OF_A_LAYER = ("window", "softcap", "sinks", "alibi_slopes", "rotation", "image_mask")


@dataclass
class FailureGroup(Generic[Example]):
    """Failed checks with one verdict and one likeliest cause."""

    verdict: Verdict
    cause: str
    example: Example  # The first with a saved case, or else the first.
    count: int = 0


class FailureGroups(Generic[Example]):
    """Groups the failed checks of a layer or a part, and keeps one example of each group."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Verdict, str], FailureGroup[Example]] = {}

    def add(self, finding: Finding, example: Example) -> FailureGroup[Example]:
        cause = finding.causes[0] if finding.causes else NO_KNOWN_FAULT.cause
        first = FailureGroup(finding.verdict, cause, example)
        failure = self._groups.setdefault((finding.verdict, cause), first)
        failure.count += 1
        return failure

    def by_urgency(self) -> list[FailureGroup[Example]]:
        return sorted(self._groups.values(), key=_urgency)

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(failure.cause for failure in self.by_urgency()))


def _urgency(failure: FailureGroup[Example]) -> tuple[int, bool, int]:
    """A sort key: bugs first, and named causes before `unexplained`."""
    return -failure.verdict.severity, failure.cause == NO_KNOWN_FAULT.cause, -failure.count


@dataclass
class LayerSummary:
    """The checks of one attention layer, over all ranks and starts."""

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
    def name(self) -> str:
        return self.layer.name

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
        """The groups of failed checks, the most urgent first."""
        return self._failures.by_urgency()

    @property
    def causes(self) -> list[str]:
        return self._failures.causes

    @property
    def health(self) -> list[str]:
        needed = dict.fromkeys(_ONLY_IF_EVERYWHERE, max(1, self.phases.total()))
        return [flag for flag in HEALTH if self._flags[flag] >= needed.get(flag, 1)]

    @property
    def notes(self) -> list[str]:
        """What the layer's checks leave out, and its health."""
        unexercised = [
            f"{feature} not exercised; a kernel that ignored it would pass on these inputs too"
            for feature in self.not_exercised
        ]
        return [*self.layer.notes, *unexercised, *(f"{x}: {HEALTH[x]}" for x in self.health)]

    @property
    def unchecked(self) -> str | None:
        """Why the layer has no check, if it has none."""
        if self.checks:
            return None
        if not self.has_run:
            return "the trace has no sign that an image reached the tower"
        return self.layer.unchecked or "no row has been checked yet"

    @property
    def result(self) -> PartResult:
        finding = Finding(
            self.verdict, tuple(self.causes), rows=self.rows, budget_ratio=self.budget_ratio
        )
        return PartResult(self.name, self.layer.kind, finding)


@dataclass
class PartSummary:
    """The checks of one part of the whole model, over all ranks and starts."""

    model: str
    name: str
    kind: str
    layer: str | None = None
    reason: str | None = None  # Why it cannot be checked.
    rows: int = 0
    budget_ratio: float = 0.0  # The worst row's error over a row's limit.
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    _failures: FailureGroups[PartFailure] = field(default_factory=FailureGroups)

    def add(self, ratio: float, rows: int, failure: PartFailure | None) -> None:
        self.rows += rows
        self.budget_ratio = max(self.budget_ratio, math.inf if math.isnan(ratio) else ratio)
        if failure is None:
            self.verdicts[Verdict.ROUNDING] += 1
        else:
            self.verdicts[failure.finding.verdict] += 1
            self._failures.add(failure.finding, failure)

    @property
    def checks(self) -> int:
        return self.verdicts.total()

    @property
    def verdict(self) -> Verdict:
        return worst_of(self.verdicts)

    @property
    def failures(self) -> list[FailureGroup[PartFailure]]:
        """The groups of failed checks, the most urgent first."""
        return self._failures.by_urgency()

    @property
    def causes(self) -> list[str]:
        return self._failures.causes

    @property
    def unchecked(self) -> str | None:
        """Why the part has no check, if it has none."""
        return None if self.checks else self.reason or "no token has been checked there"

    @property
    def result(self) -> PartResult:
        finding = Finding(
            self.verdict, tuple(self.causes), rows=self.rows, budget_ratio=self.budget_ratio
        )
        return PartResult(self.name, self.kind, finding, self.layer)


@dataclass
class ReachTotals:
    """How far a trace's checks went. Zero and None stand for what the trace does not say."""

    longest_request: int = 0  # In tokens, up to the last one that was checked.
    widest_batch: int = 0  # Requests in a step that was checked.
    attention_noise: set[str] = field(default_factory=set)  # The dtypes whose rounding is allowed.
    max_attention_error: float | None = None  # Absolute, in attention or RoPE.
    noise: set[str] = field(default_factory=set)  # The same two for the whole model.
    max_logit_error: float | None = None
    experts_used: float | None = None  # The share that some judged token was routed to.
    paths: set[str] = field(default_factory=set)  # By `EnginePath`, those that some check took.

    def add_record(self, record: Record) -> None:
        finding = record.finding
        if finding.verdict == Verdict.UNCHECKED:
            return
        self.longest_request = max(self.longest_request, record.length)
        self.widest_batch = max(self.widest_batch, record.batch)
        self.max_attention_error = _larger(self.max_attention_error, finding.max_abs_error)
        self.paths.update(record.paths)
        if finding.dtype:
            self.attention_noise.add(finding.dtype)

    def add_pass(self, made: Pass, tokens: list[Token]) -> None:
        """Add a pass, of which only `tokens` count."""
        self.longest_request = max(self.longest_request, *(x.position + 1 for x in tokens))
        self.widest_batch = max(self.widest_batch, made.batch)
        self.max_logit_error = _larger(self.max_logit_error, made.logit_error)

    def add_list(self, part_list: PartList, is_of_all_requests: bool) -> None:
        if part_list.noise:
            self.noise.add(part_list.noise)
        if is_of_all_requests:
            self.experts_used = _larger(self.experts_used, part_list.experts_used)

    def as_reach(self) -> Reach:
        return Reach(
            longest_request=self.longest_request or None,
            widest_batch=self.widest_batch or None,
            experts_used=self.experts_used,
            noise=" and ".join(sorted(self.noise or self.attention_noise)) or None,
            attention_noise=" and ".join(sorted(self.attention_noise)) or None,
            max_logit_error=self.max_logit_error,
            max_attention_error=self.max_attention_error,
        )


def _larger(so_far: float | None, value: float | None) -> float | None:
    return max((x for x in (so_far, value) if x is not None), default=None)


@dataclass
class UnknownOp:
    """The records of one op that this release does not know."""

    records: int = 0
    without_verdict: int = 0
    failures: Counter[Verdict] = field(default_factory=Counter)
    first_failing_layer: str | None = None

    def add(self, record: UnknownRecord) -> None:
        self.records += 1
        self.without_verdict += not record.has_verdict
        if record.failed:
            self.failures[record.finding.verdict] += 1
            if self.first_failing_layer is None and record.layer:
                self.first_failing_layer = record.layer


def unknown_failures(ops: Mapping[Stage, UnknownOp]) -> list[Verdict]:
    return [verdict for op in ops.values() for verdict in op.failures]


def skipped_ops(ops: Mapping[Stage, UnknownOp]) -> Iterator[Skipped]:
    """List each op that is not understood. A verdict that cannot be read bars a pass."""
    for name, op in ops.items():
        details = [f"{count:,} with the verdict {x}" for x, count in op.failures.items()]
        if op.first_failing_layer:
            details.append(f"the first failure is in {op.first_failing_layer}")
        if op.without_verdict:
            details.append(
                f"{op.without_verdict:,} with no readable verdict, which rules out a pass"
            )
            yield Skipped(Reason.UNREADABLE_VERDICT, name, count=op.without_verdict)
        yield Skipped(Reason.UNKNOWN_OP, name, "".join(f"; {x}" for x in details), op.records)
