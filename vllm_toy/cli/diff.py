"""`vllm-toy diff`."""

import argparse

from vllm_toy.cli.outcome import outcome_of, print_json
from vllm_toy.compare.diff import compare
from vllm_toy.report.diff import diff_json, diff_page, print_diff
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    first, second = args.traces
    diff = compare(load_trace(first), load_trace(second))
    outcome = outcome_of(diff.results, args)
    if args.html is not None:
        diff_page(diff, outcome.verdict).save(args.html)
    if args.json:
        print_json(diff_json(diff, outcome.verdict))
    else:
        print_diff(diff, outcome.verdict)
    return outcome.exit_code
