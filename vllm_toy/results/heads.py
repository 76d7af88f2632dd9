"""Sums up a layer's records by head, in memory that does not grow with their number."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.schema import Record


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
        """The head's worst row. A record names one row, every head's if it has no other."""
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


def _bucket(row: int) -> int:
    return max(0, row).bit_length()


def _badness(check: HeadCheck) -> tuple[int, float]:
    return check.verdict.severity, check.ratio


def _interest(check: HeadCheck) -> tuple[int, float]:
    """A sort key: the worst failure, or else the check of the most rows."""
    if check.verdict == Verdict.ROUNDING:
        return check.verdict.severity, check.record.finding.rows
    return _badness(check)
