"""The page of a diff."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_toy.compare.diff import Diff, LeftOut
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.parts import PartDiff, PartLeftOut
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import diff_wording
from vllm_toy.report.diff_plot import Column, Plot, plot
from vllm_toy.report.page import ModelPicture
from vllm_toy.report.view import (
    Meter,
    PageContent,
    ResultView,
)
from vllm_toy.results.report import Outcome
from vllm_toy.text import counted
from vllm_toy.trace.schema import running_order

_Layer = LayerDiff | LeftOut


class _Row(NamedTuple):
    name: str
    verdict: Verdict
    cells: Sequence[str]  # Empty if the layer was not compared.


class _Landmark(NamedTuple):
    title: str
    name: str
    size: str


def diff_page(diff: Diff, outcome: Outcome) -> PageContent:
    layers: list[_Layer] = [*diff.layers, *diff.left_out]
    layers.sort(key=lambda layer: running_order(layer.place.kind, layer.place.index))
    meters = [
        Meter("Attention", len(diff.layers), len(layers), "layers"),
        Meter("The whole model", len(diff.parts), len(diff.all_parts), "parts"),
    ]
    values = {
        "landmarks": list(_landmarks(diff)),
        "advice": diff_wording.advice(diff, outcome),
        "picture": ModelPicture([_tile(part) for part in diff.all_parts]),
        "part_plot": _part_plot(diff) if diff.parts else None,
        "layer_plot": _layer_plot(diff, layers) if diff.layers else None,
        "rows": [_row(layer) for layer in layers],
        "not_compared": [(layer.name, diff_wording.why_left_out(layer)) for layer in diff.left_out],
    }
    return PageContent("diff.html", diff_wording.labelled_sides(diff), meters, values)


def _landmarks(diff: Diff) -> Iterator[_Landmark]:
    if diff.start is not None:
        yield _Landmark("Where the traces first part", diff.start.name, _size(diff.start))
    for where, largest in (("attention", diff.largest), ("a part", diff.largest_part)):
        if largest is not None and largest.difference:
            yield _Landmark(f"The largest difference in {where}", largest.name, _size(largest))


def _size(compared: LayerDiff | PartDiff) -> str:
    if isinstance(compared, PartDiff):
        return f"Outputs differ by {compared.difference:.2g} (limit {compared.limit:.2g})"
    measured = compared.measured
    return (
        f"Inputs differ by {measured.inputs:.2g} (limit {compared.input_limit:.2g}), "
        f"outputs by {measured.output:.2g} (limit {compared.output_limit:.2g})"
    )


def _tile(part: PartDiff | PartLeftOut) -> ResultView:
    if isinstance(part, PartLeftOut):
        lines = [f"Not compared: {diff_wording.why_part_left_out(part)}"]
    else:
        size = f"{_size(part)}, over {counted(part.rows, 'row')}."
        lines = [diff_wording.part_explanation(part) or size]
    return ResultView(part.name, part.verdict, "", lines, part.kind, part.layer)


def _part_plot(diff: Diff) -> Plot:
    columns = []
    previous_layer = None
    for part in diff.all_parts:
        starts_layer = part.layer is not None and part.layer != previous_layer
        label = (part.layer or "").rpartition(".")[2] if starts_layer else ""
        previous_layer = part.layer
        if isinstance(part, PartLeftOut):
            columns.append(Column(part.name, label, {}, {}))
        else:
            limit = {"output-limit": part.limit}
            columns.append(Column(part.name, label, {"outputs": part.difference}, limit))
    return plot(columns, diff.first_part, diff.largest_part)


def _layer_plot(diff: Diff, layers: Sequence[_Layer]) -> Plot:
    columns = []
    for layer in layers:
        label = f"{layer.place.kind[:1]}{layer.place.index}"
        if isinstance(layer, LeftOut):
            columns.append(Column(layer.name, label, {}, {}))
        else:
            differences = {"inputs": layer.measured.inputs, "outputs": layer.measured.output}
            limits = {"input-limit": layer.input_limit, "output-limit": layer.output_limit}
            columns.append(Column(layer.name, label, differences, limits))
    return plot(columns, diff.first, diff.largest)


def _row(layer: _Layer) -> _Row:
    if isinstance(layer, LeftOut):
        return _Row(layer.name, layer.verdict, ())
    name, *cells = diff_wording.table_row(layer)
    return _Row(name, layer.verdict, cells)
