"""The page of a trace's report."""

import os
from collections.abc import Sequence

from vllm_toy.report import part_wording, summary_wording, wording
from vllm_toy.report.heatmap import heatmap
from vllm_toy.report.model_picture import ModelPicture, Tile
from vllm_toy.report.view import Statement
from vllm_toy.report.templates import Meter, Page, render
from vllm_toy.results.summary import Summary, summarise
from vllm_toy.results.whole_model import PartSummary
from vllm_toy.trace.reader import Trace, load_trace


def summary_page(summary: Summary, statement: Statement, tokens: Sequence[str] = ()) -> Page:
    """Of a summary by head. `tokens` label the keys of decoder layers."""
    advice = summary_wording.advice(summary, statement.outcome)
    return render(
        "report.html",
        statement=statement,
        runs=wording.titles(summary.manifests),
        meters=_meters(summary),
        advice=advice.text,
        commands=advice.commands,
        picture=ModelPicture([_tile(summary, part) for part in summary.parts]),
        subject=part_wording.subject(summary.whole_model),
        method=part_wording.how(summary.whole_model),
        data=heatmap(summary, tokens),
    )


def _meters(summary: Summary) -> list[Meter]:
    """Of the newest start, on which a pass rests."""
    summary = summary.current
    covered = summary.coverage
    with_rope = sum(layer.checks_by_op["rope"] > 0 for layer in summary.layers)
    whole = summary.whole_model
    return [
        Meter("Attention", covered.layers_checked, covered.layers, "layers"),
        Meter("Its heads", covered.heads_checked, covered.heads, "heads"),
        Meter("RoPE" if with_rope else "RoPE, if any", with_rope, covered.layers, "layers"),
        Meter(
            f"The whole {part_wording.subject(whole)}",
            whole.parts_checked,
            len(whole.parts),
            "parts",
        ),
    ]


def _tile(summary: Summary, part: PartSummary) -> Tile:
    lines: list[str] = []
    for failure in part.failures:
        place = part_wording.place(part, failure).removeprefix(f"{part.name}, ")
        lines += failure.example.finding.evidence
        lines.append(f"Found as {failure.verdict} ({failure.cause}) in {place}.")
        lines += summary_wording.earlier_start(summary, part, failure)
    if part.unchecked:
        lines.append(f"Not checked, because {part.unchecked}.")
    else:
        rows = wording.counted(part.rows, "row")
        checks = wording.counted(part.checks, "check")
        lines.append(f"Worst of {rows} in {checks}: {part.budget_ratio:.3g} times its budget.")
    if part.failures and part.budget_ratio <= 1:
        lines.append("No row is wrong by itself; the evidence adds up over rows.")
    return Tile(part.name, part.kind, part.layer, part.verdict, lines)


def html_report(trace: Trace | str | os.PathLike[str]) -> Page:
    """The page of `vllm-toy report --html`. It displays in a notebook, and has `save(path)`."""
    if not isinstance(trace, Trace):
        trace = load_trace(trace)
    summary = summarise(trace, by_head=True)
    return summary_page(summary, summary_wording.statement(summary, summary.outcome))
