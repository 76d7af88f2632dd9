"""Finds what a trace has lost, by holding its records against its counters, files and ranks."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.launches import launches
from vllm_toy.trace.parts import PARTS, ListedPart, Pass
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.run import Run
from vllm_toy.trace.schema import FAILURES, STATUS, Record
from vllm_toy.results.report import Gap

_CASE_SUFFIX = "-case.safetensors"
_NAMED_RANKS = 8


class ListedPass(NamedTuple):
    made: Pass
    parts: tuple[ListedPart, ...]  # One for each of its ratios, or none if their list is lost.


class Audit:
    """Read every run through `records` and `passes`, and then ask for `gaps`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._ledgers: dict[Path, _Ledger] = {}

    def _ledger(self, run: Run) -> "_Ledger":
        if run.path not in self._ledgers:
            self._ledgers[run.path] = _Ledger(run)
        return self._ledgers[run.path]

    def records(self, run: Run) -> Iterator[Record]:
        ledger = self._ledger(run)
        for record in run.records(ledger.note_unfinished_line):
            ledger.add(record)
            yield record

    def passes(self, run: Run) -> Iterator[ListedPass]:
        ledger = self._ledger(run)
        parts: tuple[ListedPart, ...] = ()
        for made in run.passes(ledger.note_unfinished_line):
            if len(parts) != len(made.ratios):  # The list is written before its first pass.
                part_list = run.part_list()
                parts = part_list.parts if part_list else ()
            listed = ListedPass(made, parts if len(parts) == len(made.ratios) else ())
            ledger.add_pass(listed)
            yield listed

    @property
    def gaps(self) -> list[Gap]:
        in_runs = [gap for ledger in self._ledgers.values() for gap in ledger.gaps()]
        return [*self._trace.gaps, *_missing_ranks(self._trace), *in_runs]


def _has_checks(run: Run) -> bool:
    return any(next(lines, None) for lines in (run.records(), run.passes()))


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
            has_served = any(_has_checks(run) for run in launch.runs)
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
        self._tokens = 0
        self._part_failures = 0
        self._passes_without_list = 0

    def note_unfinished_line(self) -> None:
        self._is_cut_short = True

    def add(self, record: Record) -> None:
        self._verdicts[record.finding.verdict] += 1
        for name in (record.case, record.tensors, record.parity):
            self._claim(name)

    def add_pass(self, listed: ListedPass) -> None:
        made = listed.made
        self._tokens += len(made.tokens)
        self._part_failures += len(made.failures)
        self._passes_without_list += len(listed.parts) != len(made.ratios)
        self._claim(made.parity)

    def _claim(self, name: str | None) -> None:
        if name in self._files:
            self._unclaimed.discard(name)
        elif name is not None:
            self._absent_files += not self._run.file(name).exists()

    def _gaps_in_passes(self) -> Iterator[Gap]:
        """Counters that lag are behind the passes, and so show no gap."""
        path = self._run.path
        status = self._run.status
        if self._passes_without_list:
            count = self._passes_without_list
            yield Gap(f"the list of parts in {path / PARTS} that fits {count:,} of its passes")
        if status.part_unrecorded:
            return
        failures = sum(status.part_verdicts.get(verdict, 0) for verdict in FAILURES)
        if status.part_tokens > self._tokens:
            lost = status.part_tokens - self._tokens
            yield Gap(f"the passes of {lost:,} of the {status.part_tokens:,} tokens in {path}")
        elif failures > self._part_failures:
            yield Gap(f"{failures - self._part_failures:,} failures of parts that {path} counted")

    def gaps(self) -> Iterator[Gap]:
        path = self._run.path
        status = self._run.status
        failures = sum(max(0, status.verdicts.get(v, 0) - self._verdicts[v]) for v in FAILURES)
        counted = sum(status.verdicts.values())
        lost = max(counted - self._verdicts.total(), failures) - status.unrecorded
        if lost > 0:
            yield Gap(f"{lost:,} of the {counted:,} records that {path} counted")
        yield from self._gaps_in_passes()
        if self._is_cut_short:
            yield Gap(f"the end of the last record of {path}")
        if self._run.has_lost_its_status:
            description = f"{path / STATUS}, which its worker could not write, or which was deleted"
            yield Gap(description, may_hide_a_failure=True)
        elif (self._verdicts or self._tokens) and not (path / STATUS).exists():
            yield Gap(f"{path / STATUS}, so errors and lost records there cannot be counted")
        if self._absent_files:
            yield Gap(f"{self._absent_files:,} of the files that the records of {path} name")

        cases = sum(name.endswith(_CASE_SUFFIX) for name in self._unclaimed)
        if cases > failures:  # Only a failure is saved as a case.
            description = f"the records of {cases:,} failures whose cases are in {path}"
            yield Gap(description, may_hide_a_failure=True)
        elif self._unclaimed and not status.unrecorded + status.part_unrecorded:
            yield Gap(f"the records of {len(self._unclaimed):,} files in {path}")
