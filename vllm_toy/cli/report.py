"""`vllm-toy report`."""

import argparse
from collections.abc import Sequence

from vllm_toy.cli.outcome import exit_code, print_json
from vllm_toy.report.page import summary_page
from vllm_toy.report.terminal import print_summary
from vllm_toy.trace.reader import Trace, load_trace
from vllm_toy.trace.summary import summarise


def present(trace: Trace, args: argparse.Namespace, tokens: Sequence[str] = (), **more: str) -> int:
    """`more` goes into the JSON."""
    if args.html is None:
        summary = summarise(trace)
    else:
        summary, page = summary_page(trace, tokens)
        page.save(args.html)
    if args.json:
        print_json(summary.to_json() | more)
    else:
        print_summary(summary)
    return exit_code(summary.verdict, args)


def run(args: argparse.Namespace) -> int:
    return present(load_trace(args.trace), args)
