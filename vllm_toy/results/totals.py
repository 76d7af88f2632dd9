"""Sums up a layer's records by head, in memory that does not grow with their number."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Finding, Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.parts import PartList, Pass, Token
from vllm_toy.trace.schema import Record, Stage
from vllm_toy.trace.unknown_ops import UnknownRecord

Example = TypeVar("Example")


@dataclass
class FailureGroup(Generic[Example]):
    """Failed checks with one verdict and one likeliest cause."""

    verdict: Verdict
    cause: str
    example: Example  # The first with a saved case, or else the first.
    count: int = 0


def _urgency(failure: FailureGroup[Example]) -> tuple[int, bool, int]:
    """A sort key: bugs first, and named causes before `unexplained`."""
    return -failure.verdict.severity, failure.cause == NO_KNOWN_FAULT.cause, -failure.count


class FailureGroups(Generic[Example]):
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
    def kinds(self) -> set[tuple[Verdict, str]]:
        """The verdict and cause of each group."""
        return set(self._groups)

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(failure.cause for failure in self.by_urgency()))


class RowSpan(NamedTuple):
    first: int
    last: int
    ratio: float  # The worst error over budget in these rows.


class HeadCheck(NamedTuple):
    """What one check found in one of its heads."""

    record: Record
    head: int
    ratio: float

    @property
    def row(self) -> int | None:
        """The head's worst. A record names one row, which is every head's only if it is alone."""
        finding = self.record.finding
        if finding.worst is None:
            return None
        is_alone = finding.rows == len(finding.head_ratios)
        return finding.worst.row if is_alone or finding.worst.head == self.head else None

    @property
    def verdict(self) -> Verdict:
        finding = self.record.finding
        # A quantised cache fails without passing its own budget.
        if self.record.failed and (self.ratio > 1 or max(finding.head_ratios) <= 1):
            return finding.verdict
        return Verdict.ROUNDING


def _bucket(row: int) -> int:
    return max(0, row).bit_length()


def _badness(check: HeadCheck) -> tuple[int, float]:
    return check.verdict.severity, check.ratio


def _interest(check: HeadCheck) -> tuple[int, float]:
    """A sort key: the worst failure, or else the check of the most rows."""
    if check.verdict == Verdict.ROUNDING:
        return check.verdict.severity, check.record.finding.rows
    return _badness(check)


@dataclass
class HeadSummary:
    largest: HeadCheck  # The one with the largest ratio.
    failure: HeadCheck | None = None  # The worst one.
    with_tensors: HeadCheck | None = None  # The most telling check that kept them.
    # The worst ratio in rows 0, 1, 2-3, 4-7 and so on, where a record says so.
    by_bucket: dict[int, float] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return Verdict.ROUNDING if self.failure is None else self.failure.verdict

    @property
    def spans(self) -> list[RowSpan]:
        buckets = sorted(self.by_bucket.items())
        return [RowSpan(2**bucket // 2, 2**bucket - 1, ratio) for bucket, ratio in buckets]

    def add(self, check: HeadCheck) -> None:
        record = check.record
        if check.ratio > self.largest.ratio:
            self.largest = check
        row = check.row
        if row is not None:
            bucket = _bucket(row)
            self.by_bucket[bucket] = max(check.ratio, self.by_bucket.get(bucket, 0))
        has_failed = check.verdict != Verdict.ROUNDING
        if has_failed:
            self.failure = max(self.failure or check, check, key=_badness)
        if record.tensors and (has_failed or OPS[record.stage].is_layer_output):
            self.with_tensors = max(self.with_tensors or check, check, key=_interest)


class Heads(dict[int, HeadSummary]):
    """The heads of one layer that were checked, by global number."""

    def add(self, record: Record) -> None:
        finding = record.finding
        if finding.verdict == Verdict.UNCHECKED:
            return
        is_routine = not record.failed and not record.tensors
        bucket = 0 if finding.worst is None else _bucket(finding.worst.row)
        for head, ratio in enumerate(finding.head_ratios, record.first_head):
            summary = self.get(head)
            if summary is None:
                summary = self[head] = HeadSummary(HeadCheck(record, head, ratio))
            elif is_routine and ratio <= summary.by_bucket.get(bucket, -1):
                continue  # Most of a long trace tells nothing new.
            summary.add(HeadCheck(record, head, ratio))


@dataclass
class UnknownOp:
    """What can be said of one such op's records."""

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


def _larger(so_far: float | None, value: float | None) -> float | None:
    return max((x for x in (so_far, value) if x is not None), default=None)


@dataclass
class ReachTotals:
    """Zero and None stand for what the trace does not say."""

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
        """`tokens` are those of the pass that count."""
        self.longest_request = max(self.longest_request, *(x.position + 1 for x in tokens))
        self.widest_batch = max(self.widest_batch, made.batch)
        self.max_logit_error = _larger(self.max_logit_error, made.logit_error)

    def add_list(self, part_list: PartList, is_of_all_requests: bool) -> None:
        if part_list.noise:
            self.noise.add(part_list.noise)
        if is_of_all_requests:
            self.experts_used = _larger(self.experts_used, part_list.experts_used)
