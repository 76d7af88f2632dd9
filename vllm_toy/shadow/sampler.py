"""Shadow mode's check of the sampler: which tokens to judge, and what the trace keeps of them.

It needs only the device's own logits, and so no reference. Token ids stay in the worker's memory.
"""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_toy.integration.draws import DrawTap, StepDraws
from vllm_toy.integration.requests import Segment
from vllm_toy.log import logger
from vllm_toy.oracle.sampler.records import Evidence
from vllm_toy.oracle.sampler.tally import Tally
from vllm_toy.results.report import SAMPLER
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.checker import Checker, CheckerJob, JobResult
from vllm_toy.shadow.context import Context
from vllm_toy.trace.parts import PartFailure, SampledStep
from vllm_toy.trace.writer import Priority

# Several requests of one step show whether they share their random numbers.
_REQUESTS_IN_A_SAMPLE = 4


class SamplerCheck:
    """Chooses requests before each step, and queues their tokens once the step has drawn them."""

    def __init__(self, tap: DrawTap, context: Context) -> None:
        self._tap = tap
        self._budget = context.budget
        self._checker = context.checker
        self._results = SamplerResults(context.checker)
        self._random = random.Random(0)
        self._is_copying = False
        self.on_logits = context.guard(self._copy_logits)
        tap.follow(context.guard, self._after_the_step, self._submit)

    def begin_step(self, segments: Sequence[Segment], in_full: Sequence[Segment]) -> None:
        """Judge every token of `in_full`. Without any, sample the step if the budget allows."""
        chosen = in_full
        if not in_full and self._budget.allows("sampler"):
            drawing = [segment for segment in segments if segment.may_sample]
            chosen = self._random.sample(drawing, min(len(drawing), _REQUESTS_IN_A_SAMPLE))
        self._is_copying = bool(chosen)
        self._tap.begin_step(chosen, is_sample=not in_full)

    def _copy_logits(self, logits: Tensor) -> Account | None:
        self._tap.on_logits(logits)
        return "sampler" if self._is_copying else None

    def _after_the_step(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """Contain and pay for a hook that runs in vLLM's thread for outputs."""

        def contained(*args: Any) -> None:
            start = time.perf_counter()
            with self._checker.contained():
                hook(*args)
            self._budget.spend("overhead", time.perf_counter() - start)

        return contained

    def _submit(self, draws: StepDraws) -> None:
        first, *others = draws.request_labels
        request = None if others else first
        job = _SamplerJob(draws, self._results, is_asked=not draws.is_sample, request=request)
        if not self._checker.submit(job, draws.wait_for_copies) and job.is_asked:
            self._checker.abandon(draws.request_labels)


@dataclass
class _SamplerJob(CheckerJob):
    draws: StepDraws
    results: "SamplerResults"

    @property
    def account(self) -> Account:
        return "sampler"

    @property
    def nbytes(self) -> int:
        return self.draws.nbytes

    def run(self) -> Iterator[JobResult]:
        self.results.add(list(self.draws.evidence()))
        return iter(())  # The sampler is a part, and has no record among the layers'.


class SamplerResults:
    """Adds up the evidence on one worker's sampler, and writes each step's to the trace."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._statistics = Tally()
        self._announced: set[str] = set()  # Causes.

    def add(self, drawn: Sequence[Evidence]) -> None:
        """Judge the tokens of one step."""
        judged = [evidence for evidence in drawn if evidence.skipped is None]
        step = self._judge(judged)
        new = {
            failure.finding.causes[0]: failure
            for failure in step.failures
            if failure.finding.causes[0] not in self._announced
        }
        priority = Priority.FAILURE if step.failures else Priority.ROUTINE
        is_written = not judged
        if judged:
            with self._checker.contained(), self._checker.writing() as writer:
                is_written = writer.add_sampled_step(
                    step, Priority.FIRST_FAILURE if new else priority
                )
        self._count(step, [x.skipped for x in drawn if x.skipped is not None], is_written)
        self._announced.update(new)
        for failure in new.values():
            logger.error("Shadow mode found a bug in %s.\n  %s", SAMPLER, failure.finding)

    def _judge(self, judged: Sequence[Evidence]) -> SampledStep:
        """A token that its settings forbid fails its own request. The others add up over all."""
        statistics = self._statistics
        forbidden: dict[str, Tally] = defaultdict(Tally)
        for evidence in judged:
            (forbidden[evidence.request] if evidence.violations else statistics).add(evidence)
        failed = [tally for tally in (*forbidden.values(), statistics) if tally.has_failed]
        if statistics.has_failed:  # Each further failure then rests on tokens of its own.
            self._statistics = Tally()
        return SampledStep(
            tokens=dict(Counter(evidence.request for evidence in judged)),
            ratio=round(statistics.finding().budget_ratio, 3),
            power=round(statistics.power, 3),
            settings=tuple(dict.fromkeys(name for x in judged for name in x.settings)),
            failures=tuple(
                PartFailure(SAMPLER, tally.finding(), tuple(tally.failing_requests), phases=())
                for tally in failed
            ),
            time=round(time.time(), 3),
        )

    def _count(self, step: SampledStep, skipped: Sequence[str], is_written: bool) -> None:
        status = self._checker.status
        causes = Counter(failure.finding.causes[0] for failure in step.failures)
        with self._checker.counting:
            status.sampler_tokens += sum(step.tokens.values())
            status.sampler_unrecorded += not is_written
            status.sampler_causes = dict(Counter(status.sampler_causes) + causes)
            status.sampler_skipped = dict(Counter(status.sampler_skipped) + Counter(skipped))
