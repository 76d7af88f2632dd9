"""Decides what to keep of each check, and keeps the counters."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.op import Case
from vllm_toy.trace.case_files import to_bytes
from vllm_toy.trace.schema import Record, RowKey, Status
from vllm_toy.trace.writer import Priority, TraceWriter

# A broken layer fails on every call. More copies of the same failure would only fill the disk.
_SAVED_PER_LAYER_AND_KIND = 3


class FailureKind(NamedTuple):
    layer_kind: str
    op: str
    verdict: Verdict
    likeliest_cause: str | None


def failure_kind(record: Record) -> FailureKind:
    finding = record.finding
    return FailureKind(record.kind, record.stage, finding.verdict, next(iter(finding.causes), None))


class Recorder:
    def __init__(self, writer: TraceWriter) -> None:
        self.writer = writer
        self.status = Status()
        self._times_restored = 0
        # By kind, how often each layer has failed in that way.
        self._failures: defaultdict[FailureKind, Counter[str]] = defaultdict(Counter)

    def add(
        self,
        record: Record,
        case: Case | None,
        keep: bool = False,
        parity: Mapping[int, RowKey] | None = None,
    ) -> None:
        """Record a check. `keep` saves even a pass's tensors; `parity` maps query rows to keys."""
        record.time = round(time.time(), 3)
        if self._times_restored != self.writer.times_restored:  # The saved cases are gone.
            self._times_restored = self.writer.times_restored
            self._failures.clear()
        self.status.count(record.finding)
        priority = Priority.ROUTINE
        written = False
        try:
            if record.failed:
                priority = self._save_failure(record, case)
            if case and keep and record.tensors is None:
                record.tensors = self._save("tensors", case, Priority.EXTRA)
            if case and parity:
                self._save_parity(record, case, parity)
        finally:  # The finding matters more than its files.
            try:
                written = self.writer.add_record(record, priority)
            finally:
                self.status.unrecorded += not written

    def _save(self, label: str, case: Case, priority: Priority) -> str | None:
        if not self.writer.has_room(case.nbytes, priority):
            return None
        return self.writer.add_file(label, to_bytes(case), priority)

    def _save_failure(self, record: Record, case: Case | None) -> Priority:
        """Save a failure's case, unless there are enough like it. Return its record's priority."""
        by_layer = self._failures[failure_kind(record)]
        by_layer[record.layer] += 1
        in_layer = by_layer[record.layer]
        priority = Priority.FIRST_FAILURE if by_layer.total() == 1 else Priority.EXTRA
        if case and in_layer <= _SAVED_PER_LAYER_AND_KIND and self.writer.has_room(0, priority):
            record.case = self._save("case", case.shrunk(record.finding), priority)
            record.tensors = self._save("tensors", case, Priority.EXTRA)
        return Priority.FIRST_FAILURE if in_layer == 1 else Priority.FAILURE

    def _save_parity(self, record: Record, case: Case, keys: Mapping[int, RowKey]) -> None:
        rows = Case(case.op, case.op.parity_tensors(case, list(keys)), case.op.spec_type())
        record.parity = self._save("parity", rows, Priority.ROUTINE)
        record.parity_rows = tuple(keys.values()) if record.parity else ()
