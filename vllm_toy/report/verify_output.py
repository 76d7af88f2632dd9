"""A `Report` for programs: JSON, and the cases of JUnit's XML."""

from collections.abc import Iterator

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.report import junit
from vllm_toy.report import verify_wording as words
from vllm_toy.report.json_output import JsonObject, finding_fields
from vllm_toy.report.view import Statement
from vllm_toy.results.report import PartResult, Report
from vllm_toy.verification.restarts import Narrowed


def _part_json(part: PartResult) -> JsonObject:
    finding = part.finding
    brief = {"verdict": finding.verdict, "causes": finding.causes}
    return {**vars(part), **brief, "finding": finding_fields(finding)}


def _narrowed_json(narrowed: Narrowed) -> JsonObject:
    cures = [trial.switch for trial in narrowed.cures]
    return {"command": narrowed.command, "cures": cures, "trials": narrowed.trials}


def verification_json(
    found: Report, statement: Statement, narrowed: Narrowed | None = None
) -> JsonObject:
    return {
        **statement.as_json(),
        "model": found.model,
        "device": found.device,
        "dtype": found.dtype,
        "first": None if found.first is None else found.first.name,
        "outputs": finding_fields(found.outputs),
        "reach": found.reach,
        "notes": found.notes,
        "narrowed": None if narrowed is None else _narrowed_json(narrowed),
        "unchecked": [
            vars(x) | {"bars_a_pass": x.bars_a_pass, "can_be_waived": x.can_be_waived}
            for x in found.unchecked
        ],
        "parts": [_part_json(part) for part in found.parts],
        "requests": found.requests,
    }


def verification_cases(found: Report, narrowed: Narrowed | None) -> Iterator[junit.Case]:
    reasons = {gap.what: gap.why for gap in found.unchecked}
    details = [*words.outputs_lines(found), *found.notes]
    if narrowed is not None:
        details += words.narrowing_lines(narrowed)
    yield junit.Case(
        "outputs", found.outputs.verdict, _message(found.outputs, reasons.get("outputs")), details
    )
    for part in found.parts:
        message = _message(part.finding, reasons.get(part.name))
        yield junit.Case(part.name, part.finding.verdict, message, words.part_lines(part))


def _message(finding: Finding, reason: str | None) -> str:
    if finding.verdict == Verdict.UNCHECKED:
        return reason or " ".join(finding.evidence)
    return ", ".join(finding.causes)
