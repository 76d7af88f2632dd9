"""`--narrow`: restarts an engine with one thing off at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import Verdict
from vllm_toy.verification import traits
from vllm_toy.verification.job import EngineResult, Job
from vllm_toy.verification.switches import Switch, command_line, difference, turned_off

# Runs a job in a new engine, given words for what sets that engine apart.
Launch = Callable[[Job, str], EngineResult]


@dataclass(frozen=True)
class Trial:
    switch: Switch
    change: str  # To the flags.
    verdict: Verdict  # `unchecked` if the restart showed nothing.
    remark: str = ""

    @property
    def cures(self) -> bool:
        return self.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS)


@dataclass(frozen=True)
class Narrowed:
    trials: tuple[Trial, ...]
    command: str  # The one with the least turned on that was seen to fail.

    @property
    def cures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cures]


def narrow(job: Job, result: EngineResult, launch: Launch, extras: tuple[str, ...]) -> Narrowed:
    """`job` gave `result`, a bug. A setting stays off if the bug is still there without it.

    `extras` are the command's own flags for prompts and images.
    """
    trials: list[Trial] = []
    for switch in Switch:
        if not _is_at_work(switch, result):
            continue
        smaller = replace(job, flags=turned_off(job.flags, switch))
        change = difference(job.flags, smaller.flags)
        try:
            restarted = launch(smaller, f"without {switch}")
        except ToyError as error:
            trials.append(Trial(switch, change, Verdict.UNCHECKED, str(error)))
            continue
        trial = _trial(switch, change, result, restarted, by_outputs=not job.check_parts)
        trials.append(trial)
        if trial.verdict == Verdict.BUG:
            job = smaller
            result = restarted
    return Narrowed(tuple(trials), command_line(job.model, job.flags, extras))


def _is_at_work(switch: Switch, result: EngineResult) -> bool:
    requests = result.found.requests
    if switch == Switch.CHUNKED_PREFILL:  # It is on by default, but seldom reached.
        return any(traits.CHUNKING in request.traits for request in requests)
    return switch in result.switches


def _trial(
    switch: Switch, change: str, before: EngineResult, after: EngineResult, by_outputs: bool
) -> Trial:
    if switch in after.switches:
        return Trial(switch, change, Verdict.UNCHECKED, "these flags did not turn it off")
    verdict = after.found.outputs.verdict if by_outputs else after.found.verdict
    failed = {request.name for request in before.found.requests if request.verdict == Verdict.BUG}
    sent = {request.name for request in after.found.requests}
    if verdict != Verdict.BUG and failed and not failed & sent:
        remark = "it passes, but the requests that failed are then no part of the workload"
        return Trial(switch, change, Verdict.UNCHECKED, remark)
    also_off = [each for each in before.switches if each not in (switch, *after.switches)]
    remark = f"that also turned off {' and '.join(also_off)}" if also_off else ""
    return Trial(switch, change, verdict, remark)
