"""Puts a `Report` into words."""

from collections import Counter
from collections.abc import Sequence

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.report.view import Statement
from vllm_toy.report.wording import NOTHING_TO_FIX, counted, listed, replay
from vllm_toy.results.report import ExitCode, Outcome, PartResult, Report
from vllm_toy.results.skipped import Skipped
from vllm_toy.trace.schema import FAILURES
from vllm_toy.verification.restarts import Narrowed, Trial


def title(found: Report) -> str:
    return f"{found.model} on {found.device}, in {found.dtype}"


def statement(found: Report, outcome: Outcome) -> Statement:
    covered = _covered(found) if found.reach is None else f"{_covered(found)} {found.reach}"
    return Statement(outcome, _headline(found, outcome), covered, _left_out(found.unchecked))


def failing_parts(found: Report) -> list[PartResult]:
    """Bugs first, each verdict in the order of the forward pass."""
    failing = [part for part in found.parts if part.finding.verdict in FAILURES]
    return sorted(failing, key=lambda part: -part.finding.verdict.severity)


def _causes(finding: Finding) -> str:
    return f" ({', '.join(finding.causes)})" if finding.causes else ""


def _headline(found: Report, outcome: Outcome) -> str:
    outputs = found.outputs
    num_checked = found.parts_checked
    if found.first is not None:
        return f"The first wrong part is {found.first.name}{_causes(found.first.finding)}."
    if outputs.verdict == Verdict.BUG:
        though = ", though no part that was checked is" if num_checked else ""
        return f"The outputs are wrong{_causes(outputs)}{though}."
    coarse = failing_parts(found)
    if coarse:
        return f"No bug, but precision is lost, first in {coarse[0].name}."
    if outputs.verdict == Verdict.PRECISION_LOSS:
        return "No bug, but the outputs have lost precision."
    if outcome.exit_code == ExitCode.UNCHECKED:
        return ""
    subjects = ["the outputs"] if outputs.verdict == Verdict.ROUNDING else []
    if num_checked:
        share = "all" if num_checked == len(found.parts) else f"{num_checked:,} of"
        subjects.append(f"{share} {len(found.parts):,} parts")
    subject = " and ".join(subjects).capitalize()
    noise = found.dtype if found.reach is None else found.reach.noise
    return f"{subject} match transformers, within the noise of {noise}."


def _covered(found: Report) -> str:
    judged = [request for request in found.requests if request.verdict != Verdict.UNCHECKED]
    num_positions = sum(len(request.positions) for request in judged)
    outputs = (
        f"logprobs at {counted(num_positions, 'position')} of {counted(len(judged), 'request')}"
    )
    num_checked = found.parts_checked
    parts = f"{num_checked:,} of {len(found.parts):,} parts" if num_checked else "no parts"
    return f"Checked: {outputs if judged else 'no outputs'}, and {parts}."


def _left_out(gaps: Sequence[Skipped]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for gap in dict.fromkeys(gaps):
        by_reason.setdefault(gap.why, []).append(gap.what)
    return [
        f"Not checked: {listed(names)} ({why.rstrip('.')})." for why, names in by_reason.items()
    ]


def _details(finding: Finding) -> list[str]:
    return [*finding.evidence, *finding.warnings]


def outputs_lines(found: Report) -> list[str]:
    counts = Counter(request.verdict for request in found.requests)
    lines = _details(found.outputs)
    if 0 < counts[Verdict.BUG] < len(found.requests):
        names = [request.name for request in found.requests if request.verdict == Verdict.BUG]
        lines.append(f"Wrong: {listed([repr(name) for name in names])}.")
    return lines


def part_heading(part: PartResult) -> str:
    heading = f"{part.name} [{part.kind}]: {part.finding.verdict}{_causes(part.finding)}"
    if part.phases:
        heading += f" in {' and '.join(part.phases)}"
    if part.ranks:
        ranks = listed([str(rank) for rank in part.ranks])
        heading += f", on {'rank' if len(part.ranks) == 1 else 'ranks'} {ranks}"
    return heading


def part_lines(part: PartResult) -> list[str]:
    finding = part.finding
    lines = []
    if finding.rows:
        lines.append(
            f"Worst of {counted(finding.rows, 'row')}: {finding.budget_ratio:.3g} times its "
            f"budget. Relative error {finding.relative_error:.3g}, and at most "
            f"{finding.max_abs_error:.3g} in one element."
        )
    lines += _details(finding)
    if part.case is not None:
        lines.append(f"Replay it: {replay(part.case)}")
    return lines


def _trial_line(trial: Trial) -> str:
    if trial.cures:
        result = "CURED"
    else:
        result = "still fails" if trial.verdict == Verdict.BUG else "not known"
    remark = f"; {trial.remark}" if trial.remark else ""
    return f"Without {trial.switch} ({trial.change}): {result}{remark}."


def narrowing_lines(narrowed: Narrowed) -> list[str]:
    lines = [_trial_line(trial) for trial in narrowed.trials]
    lines.append(f"The smallest command that still fails: {narrowed.command}")
    cures = narrowed.cures
    if cures:
        lines.append(f"What cures it: turning off {cures[0].switch} ({cures[0].change}).")
    else:
        lines.append("No setting was shown to cure it.")
    return lines


def advice(found: Report, outcome: Outcome, narrowed: Narrowed | None) -> str:
    if found.first is not None:
        return (
            f"Start with {found.first.name}. It was given the device's own input, "
            "so the parts before it are not to blame."
        )
    if found.outputs.verdict == Verdict.BUG:
        if narrowed is not None:
            return "Debug with the smallest command that still fails, and attach it to a report."
        if found.device.startswith("http"):
            return "Run this on the server's machine with its flags and no --url, to find the part."
        return "Add --narrow, to find the engine's setting that the fault depends on."
    if outcome.verdict == Verdict.PRECISION_LOSS:
        return "If you did not ask for a coarser format there, look at that kernel's dtypes."
    if outcome.exit_code == ExitCode.UNCHECKED:
        return "See what was not checked, and why."
    return NOTHING_TO_FIX
