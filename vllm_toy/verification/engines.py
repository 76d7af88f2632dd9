"""The command's engines: one as configured, an eager one if that adds something, and restarts."""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.report import CONFIGURED, Report
from vllm_toy.results.skipped import Effect, Reason, Skipped
from vllm_toy.results.two_engines import with_eager_report, without_eager_report
from vllm_toy.trace.engine_runs import EngineRun, RecordedRun, new_run_folder
from vllm_toy.verification.exchange import Progress
from vllm_toy.verification.launching import EngineJob, PlannedRun, run_job
from vllm_toy.verification.stored import answer_of, gap_of, members_of
from vllm_toy.verification.switches import (
    BYPASS_HOOKS,
    Switch,
    command_line,
    difference,
    eager_flags,
    turned_off,
    without_secrets,
)
from vllm_toy.verification.traits import Trait

# Runs a job in a new engine and ends that, given words for what sets the engine apart.
Launcher = Callable[[EngineJob, str], RecordedRun]
# Judges a run, given the folder for the cases of its wrong parts, if they are wanted.
Judge = Callable[[RecordedRun, Path | None], Report]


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


class EngineResult(NamedTuple):
    """One engine's run, and the report on it alone."""

    run: EngineRun
    found: Report

    @property
    def switches(self) -> tuple[Switch, ...]:
        """Those that were on."""
        return members_of(Switch, self.run.switches)


class Judged(NamedTuple):
    found: Report  # On both engines together.
    configured: EngineResult
    eager: EngineResult | None = None


def launcher(
    logs: Path, folder: Path, progress: Progress, approve: Callable[[PlannedRun, Path], None]
) -> Launcher:
    """Engines record inside `folder`. `approve` raises to keep one from starting."""
    numbers = itertools.count(1)

    def launch(job: EngineJob, how: str) -> RecordedRun:
        number = next(numbers)
        run_folder = new_run_folder(folder, number).absolute()
        job = replace(job, folder=str(run_folder))
        progress(f"Starting vLLM {how}", 0, 0)
        log = logs / f"engine-{number}.log"
        run = run_job(job, log, progress, lambda planned: approve(planned, run_folder))
        return RecordedRun(run, run_folder)

    return launch


def verify_in_engines(
    job: EngineJob,
    launch: Launcher,
    judge: Judge,
    save: Path | None,
    narrows: bool,
    extras: tuple[str, ...],
) -> Verified:
    """Ask the engines, judge them once they are gone, and narrow a bug down.

    `extras` are the command's own flags for its requests.
    """
    runs = ask_engines(job, launch)
    found, configured, eager = judge_engines(runs, judge, save)
    if found.lacks_twins:
        job = replace(job, why_no_reference=found.why_no_reference)
        try:
            runs = [launch(job, "again, to compare it with itself")]
        except ToyError as error:
            return Verified(replace(found, notes=(*found.notes, f"A restart failed: {error}")))
        found, configured, eager = judge_engines(runs, judge, save)
    if len(runs) == 1 and _eager_engine_would_add(configured):
        second = _ask_eager_engine(job, launch)
        found, configured, eager = _with_eager_engine(configured, second, judge, save)
    if not narrows or found.verdict != Verdict.BUG:
        return Verified(found)
    if found.outputs.verdict == Verdict.BUG:
        job, result = replace(job, check_parts=False), configured
    elif eager is None or (found.first is not None and CONFIGURED in found.first.engines):
        result = configured
    else:
        job, result = _in_eager_mode(job), eager
    return Verified(found, _narrow(job, result, launch, judge, extras))


def ask_engines(job: EngineJob, launch: Launcher) -> list[RecordedRun]:
    """Run a job as configured, and then in eager mode if that is needed."""
    configured = launch(job, "as configured")
    if not needs_eager_engine(configured):
        return [configured]
    return [configured, _ask_eager_engine(job, launch)]


def needs_eager_engine(configured: RecordedRun) -> bool:
    """Decide, before any judging, whether an eager engine would show parts that this one hid."""
    # These load torch.
    from vllm_toy.trace.recording import read_indexes
    from vllm_toy.verification.sampled import shows_every_part

    run = configured.run
    if not run.answers or not set(members_of(Switch, run.switches)) & set(BYPASS_HOOKS):
        return False
    if run.why_no_reference is not None:
        return False
    if run.why_parts_hidden is not None:
        return True
    try:
        index = read_indexes(configured.folder)[0]
    except Exception:  # Judging will say what is wrong with it.
        return False
    return not shows_every_part(index, list(map(answer_of, run.answers)))


def _eager_engine_would_add(configured: EngineResult) -> bool:
    """Whether judging left parts of a compiled engine open, or found a bug to look into."""
    found = configured.found
    is_compiled = set(configured.switches) & set(BYPASS_HOOKS) - {Switch.SPECULATION}
    if not is_compiled or not _lists_the_model(found) or found.skipped_for(Reason.ENGINE_LOST):
        return False
    is_open = found.skipped_for(Reason.PARTS_HIDDEN) or found.parts_checked < len(found.parts)
    return bool(is_open) or found.verdict == Verdict.BUG


def _lists_the_model(found: Report) -> bool:
    """False if there was no reference, or no answer."""
    return any(part.is_in_the_model for part in found.parts)


def _in_eager_mode(job: EngineJob) -> EngineJob:
    return replace(job, flags=eager_flags(job.flags))


def _ask_eager_engine(job: EngineJob, launch: Launcher) -> RecordedRun:
    """Run the second engine. Its failure is kept as a run without files, to bar a pass later."""
    job = _in_eager_mode(job)
    try:
        return launch(job, "in eager mode, for the parts")
    except ToyError as error:
        failed = EngineRun(job.model, flags=without_secrets(job.flags), why_not_started=str(error))
        return RecordedRun(failed, Path(os.devnull))


def losses_of(run: EngineRun) -> list[Skipped]:
    """List what keeps a run from passing, however its judging goes."""
    reasons = [
        (Reason.NO_REFERENCE, "the whole model", run.why_no_reference),
        (Reason.PARTS_LOST, "the eager engine", run.why_not_started),
        (Reason.PARTS_LOST, "some of the parts", run.why_parts_incomplete),
    ]
    lost = [gap for gap in map(gap_of, run.gaps) if gap.reason.effect == Effect.BARS]
    return lost + [Skipped(reason, what, why) for reason, what, why in reasons if why is not None]


def judge_engines(runs: Sequence[RecordedRun], judge: Judge, save: Path | None) -> Judged:
    """Judge what `ask_engines` returned, here or on another machine."""
    configured = EngineResult(runs[0].run, judge(runs[0], save))
    if len(runs) == 1:
        return Judged(configured.found, configured)
    return _with_eager_engine(configured, runs[1], judge, save)


def _with_eager_engine(
    configured: EngineResult, eager: RecordedRun, judge: Judge, save: Path | None
) -> Judged:
    if not _lists_the_model(configured.found):
        return Judged(configured.found, configured)
    change = difference(configured.run.flags, eager.run.flags)
    why = eager.run.why_not_started
    if why is None:
        try:
            result = EngineResult(eager.run, judge(eager, save))
        except ToyError as error:
            why = str(error)
        else:
            found = with_eager_report(configured.found, result.found, change)
            return Judged(found, configured, result)
    return Judged(without_eager_report(configured.found, change, f"failed: {why}"), configured)


def _narrow(
    job: EngineJob, result: EngineResult, launch: Launcher, judge: Judge, extras: tuple[str, ...]
) -> Narrowed:
    """Restart with one setting off at a time. Each stays off if the bug is still there.

    `job` gave `result`, a bug. `extras` are the command's own flags for its requests.
    """
    trials: list[Restart] = []
    for switch in Switch:
        if not _is_at_work(switch, result):
            continue
        smaller = replace(job, flags=turned_off(job.flags, switch))
        change = difference(job.flags, smaller.flags)
        try:
            recorded = launch(smaller, f"without {switch}")
            restarted = EngineResult(recorded.run, judge(recorded, None))
            shutil.rmtree(recorded.folder, ignore_errors=True)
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


def _agrees_with_itself(found: Report) -> bool:
    """Whether a run without a reference and without a bug compared all that it set out to."""
    is_whole = not any(gap.reason.effect == Effect.BARS for gap in found.unchecked)
    return found.why_no_reference is not None and bool(found.requests) and is_whole


def _restart_result(
    switch: Switch, change: str, before: EngineResult, after: EngineResult, by_outputs: bool
) -> Restart:
    if switch in after.switches:
        return Restart(switch, change, Verdict.UNCHECKED, "these flags did not turn it off")
    verdict = after.found.outputs.verdict if by_outputs else after.found.verdict
    failed = {request.name for request in before.found.requests if request.verdict == Verdict.BUG}
    if verdict == Verdict.UNCHECKED and _agrees_with_itself(after.found):
        verdict = Verdict.ROUNDING
    sent = {request.name for request in after.found.requests}
    if verdict != Verdict.BUG and failed and not failed & sent:
        remark = "it passes, but the requests that failed are then no part of the workload"
        return Restart(switch, change, Verdict.UNCHECKED, remark)
    also_off = [each for each in before.switches if each not in (switch, *after.switches)]
    remark = f"that also turned off {' and '.join(also_off)}" if also_off else ""
    return Restart(switch, change, verdict, remark)
