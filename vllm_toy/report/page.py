"""One self-contained HTML page. Text from a trace is escaped here, or set as text by the script."""

import html
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from vllm_toy.oracle.finding import HEALTH
from vllm_toy.text import printable
from vllm_toy.trace.heads import LayerDetail
from vllm_toy.trace.reader import Trace, file_of, load_trace
from vllm_toy.trace.schema import Record
from vllm_toy.trace.summary import Summary, summarise

if TYPE_CHECKING:
    from vllm_toy.compare.diff import Diff

# Shared by all heads with kept tensors, before base64.
_PICTURE_BYTES = 3_600_000
_MAX_PICTURE_BYTES = 2**17
_ASSETS = files(__package__) / "assets"


@dataclass(frozen=True, repr=False)
class Page:
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="vllm_toy report" '
        frame += 'style="width:100%;height:48rem;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def _render(**values: Any) -> Page:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = printable
    environment.policies["json.dumps_function"] = json.dumps
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template, style, script = (
        (_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Page(environment.from_string(template).render(style=style, script=script, **values))


def _add_pictures(layers: list[dict[str, Any]], details: list[LayerDetail]) -> None:
    if not (count := sum(len(detail.with_tensors) for detail in details)):
        return
    from vllm_toy.report.pictures import picture
    from vllm_toy.trace.files import load_case

    size = max(16, min(_MAX_PICTURE_BYTES, _PICTURE_BYTES // count))
    for layer, detail in zip(layers, details, strict=True):
        by_file = defaultdict(list)
        for head, record in detail.with_tensors.items():
            by_file[file_of(record, record.tensors or "")].append(head)
        for path, heads in by_file.items():
            case = load_case(path)
            for head in (head for head in heads if head < len(layer["heads"])):
                layer["heads"][head] |= picture(case, head, layer["kind"] == "vision", size)


def summary_page(trace: Trace, tokens: Sequence[str] = ()) -> tuple[Summary, Page]:
    """`tokens` label the keys of decoder layers."""
    gathered: dict[tuple[str, str], LayerDetail] = defaultdict(LayerDetail)

    def observe(model: str, record: Record) -> None:
        gathered[model, record.layer].add(record)

    summary, notes = summarise(trace, observe), dict[tuple[str, ...], int]()
    details = [gathered[each.model, each.layer.name] for each in summary.layers]
    layers = [
        {
            "name": printable(each.layer.name),
            "kind": each.layer.kind,
            "health": [f"{flag}: {HEALTH[flag]}" for flag in each.health],
            "notes": [
                printable(note) for note in filter(None, (each.layer.unchecked, *each.layer.notes))
            ],
            "heads": [
                detail.head(head, each.head_ratios.get(head), notes)
                for head in range(max(1, each.num_heads))
            ],
        }
        for each, detail in zip(summary.layers, details, strict=True)
    ]
    _add_pictures(layers, details)
    return summary, _render(
        verdict=summary.verdict,
        headline=summary.headline,
        advice=summary.advice,
        runs=list(dict.fromkeys(manifest.title for manifest in summary.manifests)),
        scope=[summary.coverage, *summary.caveats],
        data={
            "layers": layers,
            "notes": [[printable(line) for line in note] for note in notes],
            "tokens": list(tokens),
        },
        plot=None,
    )


def html_report(trace: Trace | str | os.PathLike[str]) -> Page:
    """The page of `vllm-toy report --html`. It displays in a notebook, and has `save(path)`."""
    return summary_page(trace if isinstance(trace, Trace) else load_trace(trace))[1]


def _plot(diff: "Diff") -> dict[str, Any]:
    """Points in a 720 by 260 box, with a logarithmic vertical axis."""
    series = {
        "inputs": [layer.inputs for layer in diff.layers],
        "outputs": [layer.differences["output"] for layer in diff.layers],
        "input-limit": [layer.input_limit for layer in diff.layers],
        "output-limit": [layer.output_limit for layer in diff.layers],
    }
    logs = {
        name: [math.log10(min(max(x, 1e-9), 10)) for x in values] for name, values in series.items()
    }
    low, high = (
        math.floor(min(map(min, logs.values()))),
        math.floor(max(map(max, logs.values()))) + 1,
    )
    count = len(diff.layers)
    xs = [round(720 * (index + 0.5) / count, 1) for index in range(count)]

    def y(log: float) -> float:
        return round(260 * (high - log) / (high - low), 1)

    return {
        "series": {
            name: list(zip(xs, map(y, values), strict=True)) for name, values in logs.items()
        },
        "levels": [(y(power), f"1e{power}") for power in range(low, high + 1)],
        "ticks": [
            (x, f"{layer.kind[0]}{layer.index}") for x, layer in zip(xs, diff.layers, strict=True)
        ][:: -(-count // 16)],
        "first": next(
            (x for x, layer in zip(xs, diff.layers, strict=True) if layer is diff.first), None
        ),
        "layers": diff.layers,
    }


def diff_page(diff: "Diff") -> Page:
    return _render(
        verdict=diff.verdict,
        headline=diff.headline,
        advice=diff.advice,
        runs=[f"{label}: {side}" for label, side in zip("AB", diff.sides, strict=True)],
        scope=[
            f"Compared: {len(diff.layers)} layers, on the rows that both traces kept.",
            *diff.caveats,
        ],
        data=None,
        plot=_plot(diff) if diff.layers else None,
    )
