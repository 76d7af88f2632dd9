"""The one rule for a run's verdict and exit code. Every command that judges goes through it."""

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.trace.schema import FAILURES, Skip, Status
from vllm_toy.trace.unknown_ops import UnknownOp


class ExitCode(enum.IntEnum):
    PASSED = 0
    FAILED = 1
    UNCHECKED = 3  # 2 is for a command that came to no verdict.


@dataclass(frozen=True)
class Gap:
    """Something that should be in the input and is not."""

    description: str
    may_hide_a_failure: bool = False


@dataclass(frozen=True)
class Results:
    """What a run found, and what it left out."""

    # One for each layer or case that ran. It is `unchecked` where nothing judged that part.
    parts: Sequence[Verdict]
    status: Status = field(default_factory=Status)  # The workers' own counters.
    unknown_ops: Collection[UnknownOp] = ()
    checks: int = 0  # On record. The counters may be behind.
    gaps: Sequence[Gap] = ()
    unit: str = "layers"  # What to call the parts.
    # Of a whole model's parts, beside its attention layers. They can fail a run, but coverage is
    # taken over `parts` alone.
    others: Sequence[Verdict] = ()
    # What it set out to check and then lost, as sentences. Each bars a pass, whatever the flags.
    losses: Sequence[str] = ()
    # Those of the newest start alone, if there are several. A failure of any start counts, but
    # this one has to earn the pass.
    newest: "Results | None" = None

    @property
    def parts_checked(self) -> int:
        return sum(part != Verdict.UNCHECKED for part in self.parts)

    @property
    def errors(self) -> int:
        """An error that costs a check is in both counters."""
        return max(self.status.errors, self.status.skipped.get(Skip.ERROR, 0))

    @property
    def planned_checks(self) -> int:
        status = self.status
        made = max(self.checks, sum(status.verdicts.values()))
        skipped = sum(count for reason, count in status.skipped.items() if reason != Skip.ERROR)
        return made + skipped + status.dropped + self.errors


@dataclass(frozen=True)
class Demands:
    """How much a pass has to rest on."""

    min_coverage: float = 0.5  # The share of the parts that have a check.
    max_errors: float = 0.01  # Errors stay under this share of the planned checks.
    allow_incomplete: bool = False  # Whether a gap that may hide a failure is accepted.


DEFAULT_DEMANDS = Demands()


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    exit_code: ExitCode
    # Why what was checked is too little for a pass, as sentences.
    shortfalls: Sequence[str] = field(default=(), compare=False)
    failing: Collection[Verdict] = field(default=(Verdict.BUG,), compare=False)


def conclude(
    results: Results, fail_on: Verdict = Verdict.BUG, demands: Demands = DEFAULT_DEMANDS
) -> Outcome:
    """`fail_on` is the mildest verdict that fails the run."""
    # A failure that a full disk kept out of the records is still a failure.
    counted = results.status.failures
    unknown = [verdict for op in results.unknown_ops for verdict in op.failures]
    worst = worst_of([*results.parts, *results.others, *counted, *unknown])
    failing = [verdict for verdict in FAILURES if verdict.severity >= fail_on.severity]
    shortfalls = list(_shortfalls(results, demands))
    if worst in failing:
        return Outcome(worst, ExitCode.FAILED, shortfalls, failing)
    if not shortfalls:
        return Outcome(worst, ExitCode.PASSED, shortfalls, failing)
    verdict = worst if worst in FAILURES else Verdict.UNCHECKED
    return Outcome(verdict, ExitCode.UNCHECKED, shortfalls, failing)


def _shortfalls(results: Results, demands: Demands) -> Iterator[str]:
    if results.newest is None:
        yield from _too_few_checks(results, demands)
    elif too_few := [*_too_few_checks(results.newest, demands), *results.newest.losses]:
        yield "The newest start has to earn the pass by itself."
        yield from too_few
    yield from results.losses
    if any(op.without_verdict for op in results.unknown_ops):
        yield "A record whose verdict cannot be read may report a failure."
    if any(gap.may_hide_a_failure for gap in results.gaps) and not demands.allow_incomplete:
        yield "What is missing may hold a failure (--allow-incomplete accepts that)."


def _too_few_checks(results: Results, demands: Demands) -> Iterator[str]:
    checked = results.parts_checked
    if not checked and worst_of(results.others) == Verdict.UNCHECKED:
        yield "Nothing was checked."
    elif checked / max(1, len(results.parts)) < demands.min_coverage:
        yield (
            f"Only {checked:,} of {len(results.parts):,} {results.unit} were covered, "
            f"and a pass needs {_percent(demands.min_coverage)} (--min-coverage)."
        )
    if results.errors and results.errors / results.planned_checks >= demands.max_errors:
        yield (
            f"Errors hit {results.errors:,} of {results.planned_checks:,} planned checks, "
            f"and a pass needs under {_percent(demands.max_errors)} (--max-errors)."
        )


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
