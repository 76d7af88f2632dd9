"""The one rule for a run's verdict and exit code. Every command that judges goes through it."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.trace.schema import FAILURES, Status
from vllm_toy.trace.unknown_ops import UnknownOp


class ExitCode(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    UNCHECKED = 3  # 2 is for bad usage or input, where nothing ran.


@dataclass(frozen=True)
class Results:
    """What a run found, and what it left out."""

    # One for each layer or case that ran. It is `unchecked` where nothing judged that part.
    parts: Sequence[Verdict]
    status: Status = field(default_factory=Status)  # The workers' own counters.
    unknown_ops: Collection[UnknownOp] = ()


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    exit_code: ExitCode


def conclude(results: Results, fail_on: Verdict = Verdict.BUG) -> Outcome:
    """`fail_on` is the mildest verdict that fails the run."""
    # A failure that a full disk kept out of the records is still a failure.
    counted = [verdict for verdict in FAILURES if results.status.verdicts.get(verdict)]
    unknown = [verdict for op in results.unknown_ops for verdict in op.failures]
    worst = worst_of([*results.parts, *counted, *unknown])
    if worst.severity >= fail_on.severity:
        return Outcome(worst, ExitCode.FAILED)
    if worst != Verdict.UNCHECKED and _is_enough_to_pass(results):
        return Outcome(worst, ExitCode.PASSED)
    return Outcome(worst if worst in FAILURES else Verdict.UNCHECKED, ExitCode.UNCHECKED)


def _is_enough_to_pass(results: Results) -> bool:
    """Whether a run in which something was judged, and nothing failed, may pass."""
    if any(op.without_verdict for op in results.unknown_ops):
        return False  # One of those records may report a bug.
    no_part_was_checked = all(part == Verdict.UNCHECKED for part in results.parts)
    return not (results.unknown_ops and no_part_was_checked)
