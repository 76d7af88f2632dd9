"""Sums up a layer's records by head, in memory that does not grow with their number."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.trace.schema import Record


class RowSpan(NamedTuple):
    first: int
    last: int
    ratio: float  # The worst error over budget in these rows.


class _Badness(NamedTuple):
    severity: int
    ratio: float


@dataclass
class HeadSummary:
    failure: Record | None = None  # The worst one.
    with_tensors: Record | None = None  # The most telling check of the output that kept them.
    # The worst ratio in rows 0, 1, 2-3, 4-7 and so on, where a record says so.
    by_bucket: dict[int, float] = field(default_factory=dict)
    _badness: _Badness | None = None

    @property
    def verdict(self) -> Verdict:
        """Of a head that was checked."""
        return Verdict.ROUNDING if self.failure is None else self.failure.finding.verdict

    @property
    def spans(self) -> list[RowSpan]:
        buckets = sorted(self.by_bucket.items())
        return [RowSpan(2**bucket // 2, 2**bucket - 1, ratio) for bucket, ratio in buckets]

    def add_failure(self, record: Record, ratio: float) -> None:
        badness = _Badness(record.finding.verdict.severity, ratio)
        if self._badness is None or badness > self._badness:
            self._badness = badness
            self.failure = record

    def add_tensors(self, record: Record) -> None:
        if self.with_tensors is None or _interest(record) > _interest(self.with_tensors):
            self.with_tensors = record


def _interest(record: Record) -> tuple[int, int]:
    """A sort key: failures first, then the check of the most rows."""
    return record.finding.verdict.severity, record.finding.rows


class Heads:
    """One layer's heads, by global number."""

    def __init__(self) -> None:
        self._heads: defaultdict[int, HeadSummary] = defaultdict(HeadSummary)

    def __getitem__(self, head: int) -> HeadSummary:
        return self._heads[head]

    @property
    def with_tensors(self) -> dict[int, Record]:
        heads = self._heads.items()
        return {number: head.with_tensors for number, head in heads if head.with_tensors}

    def add(self, record: Record) -> None:
        finding = record.finding
        worst = finding.worst
        if worst is None:
            return
        ratios = dict(enumerate(finding.head_ratios, record.first_head))
        # A record names one row. It speaks for every head only if that is all it checked.
        if finding.rows == len(ratios):
            self._add_row(worst.row, ratios)
        elif worst.head in ratios:
            self._add_row(worst.row, {worst.head: ratios[worst.head]})
        if record.failed:
            over_budget = [head for head, ratio in ratios.items() if ratio > 1]
            # A quantised cache fails without passing its own budget.
            for head in over_budget or ratios:
                self._heads[head].add_failure(record, ratios[head])
        if record.tensors and OPS[record.stage].is_layer_output:
            for head in ratios:
                self._heads[head].add_tensors(record)

    def _add_row(self, row: int, ratios: dict[int, float]) -> None:
        bucket = max(0, row).bit_length()
        for head, ratio in ratios.items():
            by_bucket = self._heads[head].by_bucket
            if ratio > by_bucket.get(bucket, -1):
                by_bucket[bucket] = ratio
