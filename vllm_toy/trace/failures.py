"""Groups the failed checks of a layer or a part, and keeps one example of each group."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Finding, Verdict

Example = TypeVar("Example")


@dataclass
class Failure(Generic[Example]):
    """Failed checks with one verdict and one likeliest cause."""

    verdict: Verdict
    cause: str
    example: Example  # The first with a saved case, or else the first.
    count: int = 0


def _urgency(failure: Failure[Example]) -> tuple[int, bool, int]:
    """A sort key: bugs first, and named causes before `unexplained`."""
    return -failure.verdict.severity, failure.cause == NO_KNOWN_FAULT.cause, -failure.count


class Failures(Generic[Example]):
    def __init__(self) -> None:
        self._groups: dict[tuple[Verdict, str], Failure[Example]] = {}

    def add(self, finding: Finding, example: Example) -> Failure[Example]:
        cause = finding.causes[0] if finding.causes else NO_KNOWN_FAULT.cause
        first = Failure(finding.verdict, cause, example)
        failure = self._groups.setdefault((finding.verdict, cause), first)
        failure.count += 1
        return failure

    def by_urgency(self) -> list[Failure[Example]]:
        return sorted(self._groups.values(), key=_urgency)

    @property
    def kinds(self) -> set[tuple[Verdict, str]]:
        """The verdict and cause of each group."""
        return set(self._groups)

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(failure.cause for failure in self.by_urgency()))
