"""The data from which the page's script draws each layer and head."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.report import wording
from vllm_toy.report.view import Command, JsonObject
from vllm_toy.report.wording import short
from vllm_toy.results.heads import HeadCheck
from vllm_toy.results.summary import Summary
from vllm_toy.results.totals import LayerSummary
from vllm_toy.text import printable
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.schema import Record

# Shared by all heads with kept tensors, before base64.
_PICTURE_BYTES = 3_600_000
_MIN_PICTURE_BYTES = 16
_MAX_PICTURE_BYTES = 2**17
_MAX_LINE_LENGTH = 400

# Explanations, with their numbers. Each is sent once, because many heads share one.
_Notes = dict[tuple[str, ...], int]


class _Name(NamedTuple):
    """`model.layers.7.attn` is the row `7` of the table `model.layers.*.attn`."""

    table: str
    row: str


def heatmap(summary: Summary, tokens: Sequence[str]) -> JsonObject:
    num_pictures = sum(len(_with_tensors(layer)) for layer in summary.layers)
    share = _PICTURE_BYTES // max(1, num_pictures)
    picture_bytes = max(_MIN_PICTURE_BYTES, min(_MAX_PICTURE_BYTES, share))
    has_one_model = len({layer.model for layer in summary.layers}) == 1
    notes: _Notes = {}
    layers = []
    for layer in summary.layers:
        name = _split(layer)
        table = name.table if has_one_model else f"{layer.model}: {name.table}"
        place = {"table": printable(table), "label": name.row}
        layers.append(_layer(layer, notes, picture_bytes) | place)
    return {
        "layers": layers,
        "notes": [[printable(line) for line in note] for note in notes],
        "tokens": list(tokens),
    }


def _commands(layer: LayerSummary) -> list[Command]:
    for failure in layer.failures:
        if failure.example.case:
            return wording.reproductions(failure.example)
    return []


def _split(summary: LayerSummary) -> _Name:
    words = summary.layer.name.split(".")
    for place in reversed(range(len(words))):
        if words[place].isdecimal():
            return _Name(".".join([*words[:place], "*", *words[place + 1 :]]), words[place])
    return _Name(summary.layer.name, str(summary.layer.index))


def _with_tensors(layer: LayerSummary) -> list[HeadCheck]:
    checks = (head.with_tensors for head in layer.heads.values())
    return [check for check in checks if check and check.head < layer.num_heads]


def _layer(summary: LayerSummary, notes: _Notes, picture_bytes: int) -> JsonObject:
    layer = summary.layer
    heads = [_head(summary, head, notes) for head in range(max(1, summary.num_heads))]
    _add_pictures(heads, _with_tensors(summary), picture_bytes)
    reason = summary.unchecked or "none of the layer's checks sampled it"
    # A kernel that raised, say, has failed in no head in particular.
    headless = [each for each in summary.failures if not each.example.finding.head_ratios]
    return {
        "name": printable(layer.name),
        "failure": _headless(headless[0].example) if headless else None,
        "kind": layer.kind,
        "notes": [printable(note) for note in summary.notes],
        "unchecked": printable(reason),
        "commands": [(each.purpose, printable(each.line)) for each in _commands(summary)],
        "heads": heads,
    }


def _head(layer: LayerSummary, number: int, notes: _Notes) -> JsonObject:
    head = layer.heads.get(number)
    if head is None:
        return {"verdict": Verdict.UNCHECKED}
    data: JsonObject = {
        "verdict": head.verdict,
        "largest": _check(head.largest),
        "rows": [[span.first, span.last, short(span.ratio)] for span in head.spans],
    }
    if head.failure is not None:
        data["failure"] = _check(head.failure)
        data["note"] = notes.setdefault(_note(head.failure.record), len(notes))
    return data


def _headless(record: Record) -> JsonObject:
    return {"verdict": record.finding.verdict, "lines": [printable(x) for x in _note(record)]}


def _check(check: HeadCheck) -> JsonObject:
    record = check.record
    name = f"{record.phase} {OPS[record.stage].label} check"
    if record.request is not None:
        name += f" of request {record.request}"
    if record.rank:
        name += f" on rank {record.rank}"
    data: JsonObject = {"name": printable(name), "ratio": short(check.ratio), "row": check.row}
    if record.failed:
        data["heads"] = [record.first_head, record.first_head + len(record.finding.head_ratios) - 1]
    return data


def _note(record: Record) -> tuple[str, ...]:
    """All that a finding says but its worst row, which may be another head's."""
    finding = record.finding
    headline = str(finding).partition("\n")[0]
    lines = (headline, *finding.evidence, *finding.caveats())
    return tuple(line[:_MAX_LINE_LENGTH] for line in lines)


def _add_pictures(heads: list[JsonObject], checks: list[HeadCheck], max_bytes: int) -> None:
    if not checks:
        return
    # These load torch, which a trace without tensors does not need.
    from vllm_toy.report.pictures import pictures
    from vllm_toy.trace.case_files import load_case

    checks_by_file: dict[Path, list[HeadCheck]] = defaultdict(list)
    for check in checks:
        checks_by_file[file_of(check.record, check.record.tensors or "")].append(check)
    for path, in_file in checks_by_file.items():
        found = pictures(load_case(path), in_file, max_bytes)
        for check in in_file:
            if check.head in found:
                heads[check.head]["kept"] = _check(check) | found[check.head]
