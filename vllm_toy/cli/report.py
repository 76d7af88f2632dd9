"""`vllm-toy report`: sums up a trace."""

import argparse
from collections.abc import Sequence

from vllm_toy.cli.output import outcome_of, present
from vllm_toy.report.trace_view import TraceView
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import Trace, load_trace


def run(args: argparse.Namespace) -> int:
    return present(view_of(load_trace(args.trace), args), args).exit_code


def view_of(trace: Trace, args: argparse.Namespace, tokens: Sequence[str] = ()) -> TraceView:
    """Sum up a trace as the flags ask. `tokens` label keys on the page."""
    request = getattr(args, "request", None)
    summary = summarise(trace, by_head=args.html is not None, request=request)
    return TraceView(summary, outcome_of(summary.report, args), tokens)
