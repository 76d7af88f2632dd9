"""What the page shows of each head, gathered in one pass over the records."""

from dataclasses import dataclass, field
from typing import Any

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace.schema import Record


def short(number: float) -> float:
    """Three digits, and finite, for JSON."""
    return float(f"{min(number, 1e30):.3g}")


@dataclass
class LayerDetail:
    # By head: its worst ratio in rows 0, 1, 2-3, 4-7 and so on, where a record says so.
    by_row: dict[int, dict[int, float]] = field(default_factory=dict)
    failures: dict[int, tuple[tuple[int, float], Record]] = field(default_factory=dict)
    with_tensors: dict[int, Record] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        finding, first = record.finding, record.first_head
        if finding.worst is None:
            return
        heads = range(first, first + len(finding.head_ratios))
        # A record names one row. It speaks for every head only if that is all it checked.
        bucket = max(0, finding.worst.row).bit_length()
        for head in (
            heads
            if finding.rows == len(heads)
            else [h for h in (finding.worst.head,) if h in heads]
        ):
            rows = self.by_row.setdefault(head, {})
            if (ratio := finding.head_ratios[head - first]) > rows.get(bucket, -1):
                rows[bucket] = ratio
        if record.failed:
            for head in _failing(finding, heads):
                rank = (finding.verdict.severity, finding.head_ratios[head - first])
                if head not in self.failures or rank > self.failures[head][0]:
                    self.failures[head] = (rank, record)
        if record.tensors and record.stage == "attention":
            for head in heads:
                held = self.with_tensors.get(head)
                if held is None or _interest(record) > _interest(held):
                    self.with_tensors[head] = record

    def head(
        self, head: int, ratio: float | None, notes: dict[tuple[str, ...], int]
    ) -> dict[str, Any]:
        """Explanations go into `notes`, because many heads share one."""
        if ratio is None:
            return {"verdict": Verdict.UNCHECKED}
        spans = [
            [2**bucket // 2, 2**bucket - 1, short(x)]
            for bucket, x in sorted(self.by_row.get(head, {}).items())
        ]
        result = {"verdict": Verdict.ROUNDING, "ratio": short(ratio), "rows": spans}
        if head in self.failures:
            record = self.failures[head][1]
            lines = (
                record.place,
                *(line.strip()[:400] for line in str(record.finding).split("\n")),
            )
            result |= {
                "verdict": record.finding.verdict,
                "note": notes.setdefault(lines, len(notes)),
            }
        return result


def _failing(finding: Finding, heads: range) -> list[int]:
    over = [head for head, ratio in zip(heads, finding.head_ratios, strict=True) if ratio > 1]
    return over or list(heads)  # A quantised cache fails without passing its own budget.


def _interest(record: Record) -> tuple[int, int]:
    return record.finding.verdict.severity, record.finding.rows
