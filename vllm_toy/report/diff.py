"""Shows a diff: in the terminal, as JSON and as a page."""

from vllm_toy.compare.diff import Diff, LayerDiff
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import diff_wording
from vllm_toy.report.diff_plot import plot
from vllm_toy.report.json_output import JsonObject, unknown_ops_json
from vllm_toy.report.page import Page, render
from vllm_toy.report.terminal import say, table

_COLUMNS = (
    "layer",
    ">rows",
    ">inputs differ",
    ">limit",
    ">outputs differ",
    ">limit",
    "exceeded by",
)


def print_diff(diff: Diff, verdict: Verdict) -> None:
    say(*diff_wording.labelled_sides(diff), "")
    if diff.layers:
        table(_COLUMNS, [diff_wording.table_row(layer) for layer in diff.layers])
        say("")
    say(*diff_wording.caveats(diff))
    say(f"{verdict}: {diff_wording.headline(diff, verdict)}", verdict=verdict)


def diff_json(diff: Diff, verdict: Verdict) -> JsonObject:
    first = diff.first
    return {
        "verdict": verdict,
        "first_layer": first and first.name,
        "origin": first and first.origin,
        "summary": diff_wording.headline(diff, verdict),
        "sides": diff_wording.sides(diff),
        "diverged": diff.diverged,
        "not_understood": unknown_ops_json(diff.unknown_ops),
        "layers": [_layer_json(layer) for layer in diff.layers],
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
    }


def diff_page(diff: Diff, verdict: Verdict) -> Page:
    compared = f"Compared: {len(diff.layers)} layers, on the rows that both traces kept."
    return render(
        verdict=verdict,
        headline=diff_wording.headline(diff, verdict),
        advice=diff_wording.advice(diff, verdict),
        runs=diff_wording.labelled_sides(diff),
        scope=[compared, *diff_wording.caveats(diff)],
        plot=plot(diff) if diff.layers else None,
    )
