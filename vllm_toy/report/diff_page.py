"""The page of a diff."""

from vllm_toy.compare.diff import Diff
from vllm_toy.report import diff_wording
from vllm_toy.report.diff_plot import plot
from vllm_toy.report.page import Page, render
from vllm_toy.report.statement import Statement


def diff_page(diff: Diff, statement: Statement) -> Page:
    return render(
        statement,
        advice=diff_wording.advice(diff, statement.outcome),
        runs=diff_wording.labelled_sides(diff),
        plot=plot(diff) if diff.layers else None,
        not_compared={layer.name: diff_wording.why_left_out(layer) for layer in diff.left_out},
    )
