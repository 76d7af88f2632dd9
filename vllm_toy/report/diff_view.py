"""Shows a diff: in the terminal, as JSON and as JUnit cases."""

from collections.abc import Iterator

from vllm_toy.compare.diff import Diff, LeftOut
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.parts import PartDiff, PartLeftOut
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import diff_wording
from vllm_toy.report.diff_page import diff_page
from vllm_toy.report.json_output import unknown_ops_json
from vllm_toy.report.view import (
    JsonObject,
    Lines,
    PageContent,
    ResultView,
    Table,
    TerminalBlock,
    View,
)
from vllm_toy.results.report import Outcome

_COLUMNS = (
    "layer",
    ">rows",
    ">inputs differ",
    ">limit",
    ">outputs differ",
    ">limit",
    "exceeded by",
)
_PART_COLUMNS = ("part", ">rows", ">outputs differ", ">limit", "verdict")


class DiffView(View):
    def __init__(self, diff: Diff, outcome: Outcome) -> None:
        super().__init__(diff.results, outcome)
        self._diff = diff

    @property
    def finding(self) -> str:
        return diff_wording.finding(self._diff, self.outcome.verdict)

    @property
    def covered(self) -> str:
        return diff_wording.covered(self._diff)

    @property
    def left_out(self) -> list[str]:
        return diff_wording.left_out(self._diff)

    def blocks(self) -> Iterator[TerminalBlock]:
        diff = self._diff
        yield Lines(*diff_wording.labelled_sides(diff), "")
        if diff.layers:
            yield Table(_COLUMNS, [diff_wording.table_row(layer) for layer in diff.layers])
        if diff.parts:
            yield Lines(
                "", "Each part over its limit, and of each kind the one that comes nearest to it:"
            )
            yield Table(_PART_COLUMNS, [diff_wording.part_row(x) for x in _notable(diff.parts)])
        yield from self.ending()

    def fields(self) -> JsonObject:
        return diff_json(self._diff)

    def results(self) -> list[ResultView]:
        return diff_cases(self._diff)

    def page(self) -> PageContent:
        return diff_page(self._diff, self.outcome)


def _notable(parts: list[PartDiff]) -> list[PartDiff]:
    passing = [part for part in parts if part.verdict == Verdict.ROUNDING]
    passing.sort(key=lambda part: part.difference / part.limit)
    nearest = {part.kind: part.name for part in passing}.values()
    return [part for part in parts if part.verdict != Verdict.ROUNDING or part.name in nearest]


def diff_json(diff: Diff) -> JsonObject:
    first = diff.first
    return {
        "first_layer": first and first.name,
        "origin": first and first.origin,
        "first_part": diff.first_part and diff.first_part.name,
        "first": diff.start and diff.start.name,
        "largest_layer": diff.largest and diff.largest.name,
        "largest_part": diff.largest_part and diff.largest_part.name,
        "sides": diff_wording.sides(diff),
        "diverged": diff.diverged,
        "not_understood": unknown_ops_json(diff.unknown_ops),
        "layers": [_layer_json(layer) for layer in diff.layers],
        "layers_left_out": [_left_out_json(layer) for layer in diff.left_out],
        "parts": [_part_json(part) for part in diff.parts],
        "parts_left_out": [_part_left_out_json(part) for part in diff.parts_left_out],
        "unmatched_rows": diff.unmatched_rows,
        "missing": [gap.what for gap in diff.gaps],
    }


def _left_out_json(layer: LeftOut) -> JsonObject:
    return {
        "name": layer.name,
        "kind": layer.place.kind,
        "index": layer.place.index,
        "verdict": layer.verdict,
        "reason": layer.reason,
    }


def _part_left_out_json(part: PartLeftOut) -> JsonObject:
    return {"name": part.name, "kind": part.kind, "verdict": part.verdict, "reason": part.reason}


def _part_json(part: PartDiff) -> JsonObject:
    return {
        "name": part.name,
        "kind": part.kind,
        "layer": part.layer,
        "rows": part.rows,
        "difference": part.difference,
        "limit": part.limit,
        "verdict": part.verdict,
        "explanation": diff_wording.part_explanation(part),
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


def diff_cases(diff: Diff) -> list[ResultView]:
    compared = [
        ResultView(layer.name, layer.verdict, diff_wording.explanation(layer))
        for layer in diff.layers
    ]
    left_out = [
        ResultView(layer.name, layer.verdict, diff_wording.why_left_out(layer))
        for layer in diff.left_out
    ]
    return compared + left_out + [_part_case(part) for part in diff.all_parts]


def _part_case(part: PartDiff | PartLeftOut) -> ResultView:
    if isinstance(part, PartDiff):
        message = diff_wording.part_explanation(part)
    else:
        message = diff_wording.why_part_left_out(part)
    return ResultView(f"part {part.name}", part.verdict, message)
