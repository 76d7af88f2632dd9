"""One self-contained HTML page. Text from a trace is escaped here, or set as text by the script."""

import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from vllm_toy.report import summary_wording, wording
from vllm_toy.report.heatmap import heatmap
from vllm_toy.report.json_output import JsonObject
from vllm_toy.report.statement import Statement
from vllm_toy.text import printable
from vllm_toy.trace.reader import Trace, load_trace
from vllm_toy.trace.summary import Summary, summarise

if TYPE_CHECKING:
    from vllm_toy.report.diff_plot import Plot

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


def asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = printable
    environment.policies["json.dumps_function"] = json.dumps
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(asset(name))


def render(
    statement: Statement,
    advice: str,
    runs: Sequence[str],
    data: JsonObject | None = None,
    plot: "Plot | None" = None,
    not_compared: Mapping[str, str] | None = None,
) -> Page:
    """`data` is for the script's heatmap. `not_compared` gives a reason for each layer."""
    text = template("page.html").render(
        style=asset("page.css"),
        script=asset("page.js"),
        verdict=statement.outcome.verdict,
        headline=statement.headline,
        advice=advice,
        runs=runs,
        scope=statement.scope,
        data=data,
        plot=plot,
        not_compared=not_compared,
    )
    return Page(text)


def summary_page(summary: Summary, statement: Statement, tokens: Sequence[str] = ()) -> Page:
    """Of a summary by head. `tokens` label the keys of decoder layers."""
    return render(
        statement,
        advice=summary_wording.advice(summary, statement.outcome),
        runs=wording.titles(summary.manifests),
        data=heatmap(summary, tokens),
    )


def html_report(trace: Trace | str | os.PathLike[str]) -> Page:
    """The page of `vllm-toy report --html`. It displays in a notebook, and has `save(path)`."""
    if not isinstance(trace, Trace):
        trace = load_trace(trace)
    summary = summarise(trace, by_head=True)
    return summary_page(summary, summary_wording.statement(summary, summary.outcome))
