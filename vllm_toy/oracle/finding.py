"""The result of a check. This module imports no torch, so that reports load quickly."""

import enum
import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

HEALTH = {
    "dead_query": "the queries are nearly zero in every head; did the weights load?",
    "dead_key": "the keys are nearly zero in every head; did the weights load?",
    "dead_value": "the values are nearly zero in every head; did the weights load?",
    "many_zeros": "many elements of Q, K or V are exactly zero; look for a misread dtype",
    "uniform_attention": "every head attends evenly, which also hides RoPE and scale faults",
    "non_finite_input": "some rows see NaN or infinity in their inputs and were left out",
    "empty_rows": "some queries see no key and were left out",
    "overflow_risk": "logits come close to the largest float16",
}


class Verdict(enum.StrEnum):
    """What a check concluded, from least to most severe."""

    UNCHECKED = "unchecked"
    ROUNDING = "rounding"
    PRECISION_LOSS = "precision_loss"
    BUG = "bug"

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.UNCHECKED)


class Location(NamedTuple):
    """One query row of one head."""

    batch: int
    head: int
    row: int


class Numbering(NamedTuple):
    """The global numbers of the first head, KV head and row of a slice of larger tensors."""

    head: int = 0
    kv_head: int = 0
    row: int = 0

    def locate(self, local: Location) -> Location:
        """Translate a location in the slice to one in the larger tensors."""
        return Location(local.batch, self.head + local.head, self.row + local.row)

    def of_slice(self, head: int, kv_head: int, row: int) -> "Numbering":
        """The numbering of a further slice that starts at these local indices."""
        return Numbering(self.head + head, self.kv_head + kv_head, self.row + row)


class Explanation(NamedTuple):
    """A cause, with a sentence that gives the evidence for it."""

    cause: str  # One of `causes.CAUSES`.
    evidence: str


class Diagnosis(NamedTuple):
    """A verdict and the explanations that support it."""

    verdict: Verdict
    explanations: Sequence[Explanation] = ()  # Best first.

    @property
    def causes(self) -> tuple[str, ...]:
        return tuple(self._best_by_cause())

    @property
    def evidence(self) -> tuple[str, ...]:
        """One sentence for each of `causes`."""
        return tuple(self._best_by_cause().values())

    def _best_by_cause(self) -> dict[str, str]:
        best: dict[str, str] = {}
        for explanation in self.explanations:
            best.setdefault(explanation.cause, explanation.evidence)
        return best


JUST_ROUNDING = Diagnosis(Verdict.ROUNDING)
NO_KNOWN_FAULT = Explanation("unexplained", "No known fault matches.")


_HEADLINES = {
    Verdict.UNCHECKED: "nothing was checked",
    Verdict.ROUNDING: "every row is within what {dtype} rounding explains",
    Verdict.PRECISION_LOSS: "the formula is right, but computed more coarsely than {dtype} needs",
    Verdict.BUG: "{dtype} rounding cannot explain this result",
}


@dataclass(frozen=True)
class Finding:
    """The verdict on one call, with its causes, its error figures and what was left out."""

    verdict: Verdict
    causes: tuple[str, ...] = ()
    health: tuple[str, ...] = ()
    max_abs_error: float = 0.0
    relative_error: float = 0.0  # Norm of the error over the norm of the reference.
    budget_ratio: float = 0.0  # The worst row's error over its tight budget.
    worst: Location | None = None
    evidence: tuple[str, ...] = ()
    not_exercised: tuple[str, ...] = ()  # Requested features that change nothing on this input.
    rows: int = 0  # (batch, head, row) triples that took part in the verdict.
    head_ratios: tuple[float, ...] = ()  # `budget_ratio` by head.
    dtype: str = ""
    # The triples that were left out, by reason.
    rows_not_sampled: int = 0
    rows_without_keys: int = 0
    rows_non_finite: int = 0  # With NaN or infinity in their inputs.
    warnings: tuple[str, ...] = ()  # The check may not be the one that was meant.

    def left_out(self) -> str | None:
        """A sentence that counts the rows which took no part in the verdict, if there are any."""
        counts = {
            "outside the sample": self.rows_not_sampled,
            "without a key to see": self.rows_without_keys,
            "with NaN or infinity in their inputs": self.rows_non_finite,
        }
        parts = [f"{count:,} {reason}" for reason, count in counts.items() if count]
        if not parts:
            return None
        return f"Left out of {self.rows + sum(counts.values()):,} rows: {'; '.join(parts)}."

    def caveats(self) -> list[str]:
        """Sentences on what a pass does not prove, though its caller may assume so."""
        caveats = list(self.warnings)
        if self.not_exercised:
            caveats.append(self._not_exercised())
        if self.rows_non_finite:
            count = f"{self.rows_non_finite:,}"
            caveats.append(f"Rows with NaN or infinity in their inputs were left out: {count}.")
        return caveats

    def _not_exercised(self) -> str:
        return (
            f"Not exercised: {', '.join(self.not_exercised)}. "
            "A kernel that ignored this would pass on these inputs too."
        )

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __str__(self) -> str:
        causes = f" ({', '.join(self.causes)})" if self.causes else ""
        headline = _HEADLINES[self.verdict].format(dtype=self.dtype).strip()
        lines = [f"{self.verdict}{causes}: {headline}."]
        if self.worst is not None and self.rows:
            batch, head, row = self.worst
            lines.append(
                f"Worst of {self.rows:,} rows: batch {batch}, head {head}, row {row}, at "
                f"{self.budget_ratio:.3g} times its budget. Max error {self.max_abs_error:.3g}, "
                f"relative error {self.relative_error:.3g}."
            )
        lines += self.evidence
        left_out = self.left_out()
        if left_out is not None:
            lines.append(left_out)
        if self.not_exercised:
            lines.append(self._not_exercised())
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"Health, {flag}: {HEALTH.get(flag, 'see the docs')}" for flag in self.health]
        return "\n  ".join(lines)


OF_EMPTY_TENSORS = Finding(Verdict.UNCHECKED, evidence=("The tensors are empty.",))
