"""Renders a view as a JSON object."""

from collections.abc import Mapping

from vllm_toy.oracle.finding import Finding
from vllm_toy.report.view import JsonObject, View
from vllm_toy.results.skipped import Skipped
from vllm_toy.results.totals import UnknownOp
from vllm_toy.trace.schema import Stage


def as_json(view: View) -> JsonObject:
    """The keys that every command has, and then the command's own."""
    return {
        "verdict": view.outcome.verdict,
        "exit_code": view.outcome.exit_code,
        "summary": view.headline,
        "covered": view.covered,
        "left_out": view.left_out,
        "shortfalls": view.outcome.shortfalls,
        "unchecked": [skipped_fields(each) for each in view.report.unchecked],
        "notes": view.report.notes,
        "reach": view.report.reach,
        **view.fields(),
    }


def skipped_fields(skipped: Skipped) -> JsonObject:
    effect = {"bars_a_pass": skipped.bars_a_pass, "can_be_waived": skipped.can_be_waived}
    return vars(skipped) | effect


def finding_fields(finding: Finding) -> JsonObject:
    worst = None if finding.worst is None else finding.worst._asdict()
    return {**vars(finding), "worst": worst}


def unknown_ops_json(ops: Mapping[Stage, UnknownOp]) -> list[JsonObject]:
    return [
        {
            "op": name,
            "records": op.records,
            "failures": op.failures,
            "first_failing_layer": op.first_failing_layer,
            "without_verdict": op.without_verdict,
        }
        for name, op in ops.items()
    ]
