"""Shows a diff: in the terminal, as JSON, as JUnit cases and as a page."""

from vllm_toy.compare.diff import Diff, LeftOut
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.report import diff_wording, junit
from vllm_toy.report.json_output import JsonObject, unknown_ops_json
from vllm_toy.report.statement import Statement
from vllm_toy.report.terminal import print_statement, say, table

_COLUMNS = (
    "layer",
    ">rows",
    ">inputs differ",
    ">limit",
    ">outputs differ",
    ">limit",
    "exceeded by",
)


def print_diff(diff: Diff, statement: Statement) -> None:
    say(*diff_wording.labelled_sides(diff), "")
    if diff.layers:
        table(_COLUMNS, [diff_wording.table_row(layer) for layer in diff.layers])
    print_statement(statement)


def diff_json(diff: Diff, statement: Statement) -> JsonObject:
    first = diff.first
    return {
        **statement.as_json(),
        "first_layer": first and first.name,
        "origin": first and first.origin,
        "sides": diff_wording.sides(diff),
        "diverged": diff.diverged,
        "not_understood": unknown_ops_json(diff.unknown_ops),
        "layers": [_layer_json(layer) for layer in diff.layers],
        "layers_left_out": [_left_out_json(layer) for layer in diff.left_out],
        "unmatched_rows": diff.unmatched_rows,
        "missing": [gap.description for gap in diff.gaps],
    }


def _left_out_json(layer: LeftOut) -> JsonObject:
    return {
        "name": layer.name,
        "kind": layer.place.kind,
        "index": layer.place.index,
        "verdict": layer.verdict,
        "reason": layer.reason,
    }


def _layer_json(layer: LayerDiff) -> JsonObject:
    measured = layer.measured
    return {
        "name": layer.name,
        "kind": layer.place.kind,
        "index": layer.place.index,
        "rows": measured.rows,
        "differences": measured.differences,
        "heads": measured.heads,
        "roundoff": measured.roundoff,
        "input_limit": layer.input_limit,
        "output_limit": layer.output_limit,
        "verdict": layer.verdict,
        "origin": layer.origin,
        "explanation": diff_wording.explanation(layer),
        "runs": layer.runs,
    }


def diff_cases(diff: Diff) -> list[junit.Case]:
    compared = [
        junit.Case(layer.name, layer.verdict, diff_wording.explanation(layer))
        for layer in diff.layers
    ]
    left_out = [
        junit.Case(layer.name, layer.verdict, diff_wording.why_left_out(layer))
        for layer in diff.left_out
    ]
    return compared + left_out
