"""`vllm-toy diff`."""

import argparse

from vllm_toy.cli.output import outcome_of, present
from vllm_toy.compare.diff import compare
from vllm_toy.report.diff_view import DiffView
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    first, second = args.traces
    diff = compare(load_trace(first), load_trace(second))
    return present(DiffView(diff, outcome_of(diff.results, args)), args).exit_code
