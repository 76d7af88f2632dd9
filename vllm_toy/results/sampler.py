"""Sums up a trace's checks of the sampler, in memory that does not grow with them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from vllm_toy.oracle.sampler.records import SETTINGS
from vllm_toy.oracle.sampler.tally import SURE_POWER
from vllm_toy.results.audit import Audit
from vllm_toy.results.report import SAMPLER
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.results.totals import PartSummary
from vllm_toy.trace.parts import SampledStep
from vllm_toy.trace.reader import Trace


@dataclass
class SamplerTotals:
    """The part `sampler` of each model whose workers check it."""

    power: float = 0.0  # The most that one worker's draws have reached. See `Tally.power`.
    settings: set[str] = field(default_factory=set)  # Those that some judged token had.
    _parts: dict[str, PartSummary] = field(default_factory=dict)  # By model.

    @classmethod
    def of(
        cls, trace: Trace, audit: Audit, requests: Container[str] | None = None
    ) -> "SamplerTotals":
        """Sum up all tokens, or those of the requests with these ids of the engine's."""
        totals = cls()
        for run in trace.runs:
            if run.manifest.checks_sampler:
                model = run.manifest.model
                part = totals._parts.setdefault(model, PartSummary(model, SAMPLER, SAMPLER))
                for step in audit.sampled_steps(run):
                    totals._add(part, step, requests)
        return totals

    @property
    def parts(self) -> list[PartSummary]:
        return list(self._parts.values())

    @property
    def tokens(self) -> int:
        return sum(part.rows for part in self.parts)

    def _add(self, part: PartSummary, step: SampledStep, requests: Container[str] | None) -> None:
        """Count one check for each request's tokens, and one for each failure."""
        self.power = max(self.power, step.power)
        self.settings.update(step.settings)
        tokens = {
            name: n for name, n in step.tokens.items() if requests is None or name in requests
        }
        for failure in step.failures:
            if requests is None or any(name in requests for name in failure.requests):
                rows = sum(tokens.pop(name, 0) for name in failure.requests)
                part.add(failure.finding.budget_ratio, rows, failure)
        for rows in tokens.values():
            # The ratio is of all requests' tokens together.
            part.add(step.ratio if requests is None and not step.failures else 0.0, rows, None)

    def not_exercised(self, is_of_all_requests: bool) -> Iterator[Skipped]:
        """List what a pass on these tokens does not cover."""
        if not self.tokens:
            return
        if self.power < SURE_POWER or not is_of_all_requests:
            why = "too few of the checked tokens were drawn at random"
            yield Skipped(Reason.NOT_EXERCISED, "a small error in the sampler's probabilities", why)
        idle = [name for name in SETTINGS if name not in self.settings]
        if idle and is_of_all_requests:
            what = f"the sampler's {', '.join(idle)}"
            yield Skipped(Reason.NOT_EXERCISED, what, "no checked token had such a setting")
