"""Finds what a trace has lost, by holding its records against its counters, files and ranks."""

import itertools
from collections import Counter
from collections.abc import Iterator

from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.launches import launches
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.run import Run
from vllm_toy.trace.schema import FAILURES, STATUS, Record
from vllm_toy.trace.verdict import Gap

_CASE_SUFFIX = "-case.safetensors"
_NAMED_RANKS = 8


class Audit:
    """Read every run through `records`, and then ask for `gaps`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._gaps: list[Gap] = []

    def records(self, run: Run) -> Iterator[Record]:
        ledger = _Ledger(run)
        for record in run.records(ledger.note_unfinished_line):
            ledger.add(record)
            yield record
        self._gaps += ledger.gaps()

    @property
    def gaps(self) -> list[Gap]:
        return [*self._trace.gaps, *_missing_ranks(self._trace), *self._gaps]


def _missing_ranks(trace: Trace) -> Iterator[Gap]:
    was_chosen = [run.path for run in trace.runs] == [trace.path]
    for launch in launches(trace.runs):
        size = launch.world_size
        present = launch.ranks
        absent = (str(rank) for rank in range(size) if rank not in present)
        named = ", ".join(itertools.islice(absent, _NAMED_RANKS))
        if named:
            description = (
                f"{size - len(present)} of the {size} ranks that ran with {launch.name} "
                f"(rank {named})"
            )
            # A launch that failed to start may have left some of its ranks.
            has_served = any(next(run.records(), None) for run in launch.runs)
            yield Gap(description, may_hide_a_failure=has_served and not was_chosen)


class _Ledger:
    """A worker writes files, then their record, then its counters. We read them the other way."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._verdicts: Counter[Verdict] = Counter()
        self._files = run.tensor_files()
        self._unclaimed = set(self._files)
        self._absent_files = 0
        self._is_cut_short = False

    def note_unfinished_line(self) -> None:
        self._is_cut_short = True

    def add(self, record: Record) -> None:
        self._verdicts[record.finding.verdict] += 1
        for name in (record.case, record.tensors, record.parity):
            if name in self._files:
                self._unclaimed.discard(name)
            elif name is not None:
                self._absent_files += not file_of(record, name).exists()

    def gaps(self) -> Iterator[Gap]:
        path = self._run.path
        status = self._run.status
        failures = sum(max(0, status.verdicts.get(v, 0) - self._verdicts[v]) for v in FAILURES)
        counted = sum(status.verdicts.values())
        lost = max(counted - self._verdicts.total(), failures) - status.unrecorded
        if lost > 0:
            yield Gap(f"{lost:,} of the {counted:,} records that {path} counted")
        if self._is_cut_short:
            yield Gap(f"the end of the last record of {path}")
        if self._verdicts and not (path / STATUS).exists():
            yield Gap(f"{path / STATUS}, so errors and lost records there cannot be counted")
        if self._absent_files:
            yield Gap(f"{self._absent_files:,} of the files that the records of {path} name")

        cases = sum(name.endswith(_CASE_SUFFIX) for name in self._unclaimed)
        if cases > failures:  # Only a failure is saved as a case.
            description = f"the records of {cases:,} failures whose cases are in {path}"
            yield Gap(description, may_hide_a_failure=True)
        elif self._unclaimed and not status.unrecorded:
            yield Gap(f"the records of {len(self._unclaimed):,} files in {path}")
