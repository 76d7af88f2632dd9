"""The command's engines: one as configured, an eager one if that hid the parts, and restarts."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vllm_toy.errors import ToyError
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.results.report import Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification import switches
from vllm_toy.verification.exchange import Progress
from vllm_toy.verification.job import EngineResult, Job
from vllm_toy.verification.launching import run_job
from vllm_toy.verification.restarts import Launch, Narrowed, narrow

_ALIKE = 0.5  # Two engines with the same noise have errors within this ratio.


class Verified(NamedTuple):
    found: Report
    narrowed: Narrowed | None = None


def launcher(logs: Path, progress: Progress) -> Launch:
    numbers = itertools.count(1)

    def launch(job: Job, how: str) -> EngineResult:
        progress(f"Starting vLLM {how}", 0, 0)
        return run_job(job, logs / f"engine-{next(numbers)}.log", progress)

    return launch


def verify_in_engines(job: Job, launch: Launch, narrows: bool, extras: tuple[str, ...]) -> Verified:
    """`extras` are the command's own flags for prompts and images."""
    configured = launch(job, "as configured")
    found = configured.found
    part_job = job
    part_result = configured
    bypassing = [switch for switch in configured.switches if switch in switches.BYPASS_HOOKS]
    if configured.why_no_parts is not None and bypassing and found.parts:
        part_job = replace(job, flags=switches.eager(job.flags))
        change = switches.difference(job.flags, part_job.flags)
        try:
            part_result = launch(part_job, "in eager mode, for the parts")
        except ToyError as error:
            found = _without_parts(found, f"a second engine ({change}) failed: {error}")
        else:
            found = _merged(found, part_result.found, change)

    if not narrows or found.verdict != Verdict.BUG:
        return Verified(found)
    if found.outputs.verdict == Verdict.BUG:
        return Verified(found, narrow(replace(job, check_parts=False), configured, launch, extras))
    return Verified(found, narrow(replace(part_job, save=None), part_result, launch, extras))


def _other_gaps(found: Report) -> list[Skipped]:
    of_parts = found.skipped_for(Reason.PARTS_HIDDEN, Reason.PARTS_LOST)
    return [gap for gap in found.unchecked if gap not in of_parts]


def _without_parts(found: Report, why: str) -> Report:
    gap = Skipped(Reason.PARTS_LOST, "the parts", why)
    return replace(found, unchecked=()).with_skipped([*_other_gaps(found), gap])


def _says_nothing(configured: Finding, eager: Finding) -> bool:
    """Whether the configured engine's logprobs are as noisy as those that right parts give."""
    if configured.verdict == Verdict.BUG and set(configured.causes) <= {"gain"}:
        return eager.verdict == Verdict.UNCHECKED and eager.relative_error > (
            _ALIKE * configured.relative_error
        )
    return configured.verdict == Verdict.UNCHECKED


def _merged(configured: Report, eager: Report, change: str) -> Report:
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
