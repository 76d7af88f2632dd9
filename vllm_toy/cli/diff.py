"""`vllm-toy diff`: finds the layer or part where two traces first differ."""

import argparse

from vllm_toy.cli.output import outcome_of, present
from vllm_toy.compare.diff import compare, diff_report
from vllm_toy.report.diff_view import DiffView
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    first, second = args.traces
    diff = compare(load_trace(first), load_trace(second))
    report = diff_report(diff)
    return present(DiffView(report, outcome_of(report, args), diff), args).exit_code
