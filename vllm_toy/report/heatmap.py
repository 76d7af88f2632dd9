"""The data from which the page's script draws each layer and head."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import summary_wording
from vllm_toy.report.json_output import JsonObject, short
from vllm_toy.text import printable
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.schema import Record
from vllm_toy.trace.summary import LayerSummary, Summary

# Shared by all heads with kept tensors, before base64.
_PICTURE_BYTES = 3_600_000
_MIN_PICTURE_BYTES = 16
_MAX_PICTURE_BYTES = 2**17
_MAX_LINE_LENGTH = 400

# Explanations, with their numbers. Each is sent once, because many heads share one.
_Notes = dict[tuple[str, ...], int]


def heatmap(summary: Summary, tokens: Sequence[str]) -> JsonObject:
    num_pictures = sum(len(layer.heads.with_tensors) for layer in summary.layers)
    share = _PICTURE_BYTES // max(1, num_pictures)
    picture_bytes = max(_MIN_PICTURE_BYTES, min(_MAX_PICTURE_BYTES, share))
    notes: _Notes = {}
    layers = [_layer(layer, notes, picture_bytes) for layer in summary.layers]
    return {
        "layers": layers,
        "notes": [[printable(line) for line in note] for note in notes],
        "tokens": list(tokens),
    }


def _layer(summary: LayerSummary, notes: _Notes, picture_bytes: int) -> JsonObject:
    layer = summary.layer
    heads = [_head(summary, head, notes) for head in range(max(1, summary.num_heads))]
    if summary.heads.with_tensors:
        _add_pictures(heads, summary, picture_bytes)
    unexercised = [f"Not exercised: {feature}" for feature in summary.not_exercised]
    remarks = (layer.unchecked, *layer.notes, *unexercised)
    return {
        "name": printable(layer.name),
        "kind": layer.kind,
        "health": summary_wording.health(summary),
        "notes": [printable(note) for note in remarks if note],
        "heads": heads,
    }


def _head(layer: LayerSummary, number: int, notes: _Notes) -> JsonObject:
    if number not in layer.head_ratios:
        return {"verdict": Verdict.UNCHECKED}
    head = layer.heads[number]
    data: JsonObject = {
        "verdict": head.verdict,
        "ratio": short(layer.head_ratios[number]),
        "rows": [[span.first, span.last, short(span.ratio)] for span in head.spans],
    }
    if head.failure is not None:
        data["note"] = notes.setdefault(_note(head.failure), len(notes))
    return data


def _note(record: Record) -> tuple[str, ...]:
    lines = str(record.finding).split("\n")
    return (record.place, *(line.strip()[:_MAX_LINE_LENGTH] for line in lines))


def _add_pictures(heads: list[JsonObject], layer: LayerSummary, max_bytes: int) -> None:
    # These load torch, which a trace without tensors does not need.
    from vllm_toy.report.pictures import has_weights, picture
    from vllm_toy.trace.case_files import load_case

    heads_by_file: dict[Path, list[int]] = defaultdict(list)
    for head, record in layer.heads.with_tensors.items():
        if head < len(heads):
            heads_by_file[file_of(record, record.tensors or "")].append(head)
    is_vision = layer.layer.kind == "vision"
    for path, numbers in heads_by_file.items():
        case = load_case(path)
        if has_weights(case):
            for head in numbers:
                heads[head] |= picture(case, head, is_vision, max_bytes)
