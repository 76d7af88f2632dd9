"""Records of ops that are not in the registry, as a later release or another package may write.

We cannot tell what a pass of such an op proves, so it counts for nothing. A failure still counts.
"""

from dataclasses import dataclass

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace.schema import FAILURES, Record, Stage


@dataclass
class UnknownRecord(Record):
    """Its verdict is `unchecked`, unless it reports a failure."""

    has_verdict: bool = True  # Otherwise it may report a failure in a way that we cannot read.

    @classmethod
    def of(cls, record: Record) -> "UnknownRecord":
        unknown = cls(**vars(record))
        if not record.failed:
            unknown.finding = Finding(Verdict.UNCHECKED)
        return unknown

    @classmethod
    def salvaged(cls, stage: Stage, layer: object, finding: object) -> "UnknownRecord":
        """From the JSON values of a line that does not have the shape of a record."""
        stated = finding.get("verdict") if isinstance(finding, dict) else None
        verdict = Verdict(str(stated)) if stated in FAILURES else Verdict.UNCHECKED
        return cls(
            layer=layer if isinstance(layer, str) else "",
            kind="",
            stage=stage,
            phase="",
            finding=Finding(verdict),
            has_verdict=stated in list(Verdict),
        )
