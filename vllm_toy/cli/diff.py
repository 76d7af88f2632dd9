"""`vllm-toy diff`."""

import argparse

from vllm_toy.cli.output import outcome_of, print_json, write_junit
from vllm_toy.compare.diff import compare
from vllm_toy.report import diff_wording
from vllm_toy.report.diff import diff_cases, diff_json, print_diff
from vllm_toy.report.diff_page import diff_page
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    first, second = args.traces
    diff = compare(load_trace(first), load_trace(second))
    outcome = outcome_of(diff.results, args)
    statement = diff_wording.statement(diff, outcome)
    write_junit(args, diff_cases(diff), statement)
    if args.html is not None:
        diff_page(diff, statement).save(args.html)
    if args.json:
        print_json(diff_json(diff, statement))
    else:
        print_diff(diff, statement)
    return outcome.exit_code
