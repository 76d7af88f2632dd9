"""The command's engines: one as configured, an eager one if that hid the parts, and restarts."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Progress
from vllm_toy.verification.launching import EngineJob, EngineResult, run_job
from vllm_toy.verification.switches import (
    BYPASS_HOOKS,
    Switch,
    command_line,
    difference,
    eager_flags,
    turned_off,
)
from vllm_toy.verification.traits import Trait

_ALIKE = 0.5  # Two engines with the same noise have errors within this ratio.
# Runs a job in a new engine, given words for what sets that engine apart.
Launcher = Callable[[EngineJob, str], EngineResult]


@dataclass(frozen=True)
class Restart:
    """One run of `--narrow`, with one setting turned off."""

    switch: Switch
    change: str  # To the flags.
    verdict: Verdict  # `unchecked` if the restart showed nothing.
    remark: str = ""

    @property
    def cures(self) -> bool:
        return self.verdict in (Verdict.ROUNDING, Verdict.PRECISION_LOSS)


@dataclass(frozen=True)
class Narrowed:
    """What `--narrow` found."""

    trials: tuple[Restart, ...]
    command: str  # The one with the least turned on that was seen to fail.

    @property
    def cures(self) -> list[Restart]:
        return [trial for trial in self.trials if trial.cures]


class Verified(NamedTuple):
    found: Report
    narrowed: Narrowed | None = None


def launcher(logs: Path, progress: Progress) -> Launcher:
    numbers = itertools.count(1)

    def launch(job: EngineJob, how: str) -> EngineResult:
        progress(f"Starting vLLM {how}", 0, 0)
        return run_job(job, logs / f"engine-{next(numbers)}.log", progress)

    return launch


def verify_in_engines(
    job: EngineJob, launch: Launcher, narrows: bool, extras: tuple[str, ...]
) -> Verified:
    """Verify a job as configured, then in eager mode if that hid the parts, then narrow a bug.

    `extras` are the command's own flags for prompts and images.
    """
    configured = launch(job, "as configured")
    found = configured.found
    part_job = job
    part_result = configured
    bypassing = [switch for switch in configured.switches if switch in BYPASS_HOOKS]
    if configured.why_no_parts is not None and bypassing and found.parts:
        part_job = replace(job, flags=eager_flags(job.flags))
        change = difference(job.flags, part_job.flags)
        try:
            part_result = launch(part_job, "in eager mode, for the parts")
        except ToyError as error:
            found = _without_parts(found, f"a second engine ({change}) failed: {error}")
        else:
            found = _merged(found, part_result.found, change)

    if not narrows or found.verdict != Verdict.BUG:
        return Verified(found)
    if found.outputs.verdict == Verdict.BUG:
        return Verified(found, _narrow(replace(job, check_parts=False), configured, launch, extras))
    return Verified(found, _narrow(replace(part_job, save=None), part_result, launch, extras))


def _merged(configured: Report, eager: Report, change: str) -> Report:
    """Join the outputs of the engine as configured with the parts of the eager one."""
    if not eager.parts:
        why = "; ".join(gap.why for gap in eager.unchecked)
        return _without_parts(configured, f"a second engine ({change}) gave none: {why}")
    notes = [*configured.notes, f"The parts are those of a second engine ({change})."]
    gaps = [*_other_gaps(configured), *eager.unchecked]
    if _says_nothing(configured.outputs, eager.outputs):
        why = "the logprobs are all that it shows, and this model's are too noisy to judge"
        gaps.append(Skipped(Reason.ENGINE_TOO_NOISY, "the engine as configured", why))
        outputs = replace(configured.outputs, verdict=Verdict.UNCHECKED, causes=())
        requests = tuple(replace(x, verdict=Verdict.UNCHECKED) for x in configured.requests)
        configured = replace(configured, outputs=outputs, requests=requests)
    configured_is_wrong = configured.outputs.verdict == Verdict.BUG
    eager_is_wrong = eager.outputs.verdict == Verdict.BUG
    if configured_is_wrong and eager_is_wrong:
        notes.append("Its outputs are wrong too.")
    elif configured_is_wrong and eager.outputs.verdict == Verdict.ROUNDING:
        notes.append("Its outputs are right, so the fault depends on what that turns off.")
    elif eager_is_wrong:
        notes.append("Its outputs are wrong, unlike those of the engine as configured.")
        if eager.first is None:
            why = "its outputs are wrong, and no part explains that"
            gaps.append(Skipped(Reason.UNEXPLAINED_OUTPUTS, "the second engine", why))
    return replace(configured, parts=eager.parts, unchecked=(), notes=tuple(notes)).with_skipped(
        gaps
    )


def _says_nothing(configured: Finding, eager: Finding) -> bool:
    """Whether the configured engine's logprobs are as noisy as those that right parts give."""
    if configured.verdict == Verdict.BUG and set(configured.causes) <= {"gain"}:
        return eager.verdict == Verdict.UNCHECKED and eager.relative_error > (
            _ALIKE * configured.relative_error
        )
    return configured.verdict == Verdict.UNCHECKED


def _without_parts(found: Report, why: str) -> Report:
    gap = Skipped(Reason.PARTS_LOST, "the parts", why)
    return replace(found, unchecked=()).with_skipped([*_other_gaps(found), gap])


def _other_gaps(found: Report) -> list[Skipped]:
    of_parts = found.skipped_for(Reason.PARTS_HIDDEN, Reason.PARTS_LOST)
    return [gap for gap in found.unchecked if gap not in of_parts]


def _narrow(
    job: EngineJob, result: EngineResult, launch: Launcher, extras: tuple[str, ...]
) -> Narrowed:
    """Restart with one setting off at a time. Each stays off if the bug is still there.

    `job` gave `result`, a bug. `extras` are the command's own flags for prompts and images.
    """
    trials: list[Restart] = []
    for switch in Switch:
        if not _is_at_work(switch, result):
            continue
        smaller = replace(job, flags=turned_off(job.flags, switch))
        change = difference(job.flags, smaller.flags)
        try:
            restarted = launch(smaller, f"without {switch}")
        except ToyError as error:
            trials.append(Restart(switch, change, Verdict.UNCHECKED, str(error)))
            continue
        trial = _restart_result(switch, change, result, restarted, by_outputs=not job.check_parts)
        trials.append(trial)
        if trial.verdict == Verdict.BUG:
            job = smaller
            result = restarted
    return Narrowed(tuple(trials), command_line(job.model, job.flags, extras))


def _is_at_work(switch: Switch, result: EngineResult) -> bool:
    requests = result.found.requests
    if switch == Switch.CHUNKED_PREFILL:  # It is on by default, but seldom reached.
        return any(Trait.CHUNKING in request.traits for request in requests)
    return switch in result.switches


def _restart_result(
    switch: Switch, change: str, before: EngineResult, after: EngineResult, by_outputs: bool
) -> Restart:
    if switch in after.switches:
        return Restart(switch, change, Verdict.UNCHECKED, "these flags did not turn it off")
    verdict = after.found.outputs.verdict if by_outputs else after.found.verdict
    failed = {request.name for request in before.found.requests if request.verdict == Verdict.BUG}
    sent = {request.name for request in after.found.requests}
    if verdict != Verdict.BUG and failed and not failed & sent:
        remark = "it passes, but the requests that failed are then no part of the workload"
        return Restart(switch, change, Verdict.UNCHECKED, remark)
    also_off = [each for each in before.switches if each not in (switch, *after.switches)]
    remark = f"that also turned off {' and '.join(also_off)}" if also_off else ""
    return Restart(switch, change, verdict, remark)
