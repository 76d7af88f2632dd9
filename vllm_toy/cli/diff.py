"""`vllm-toy diff`."""

import argparse

from vllm_toy.cli.outcome import exit_code, print_json
from vllm_toy.compare.diff import compare
from vllm_toy.report.page import diff_page
from vllm_toy.report.terminal import print_diff
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    diff = compare(*map(load_trace, args.traces))
    if args.html is not None:
        diff_page(diff).save(args.html)
    if args.json:
        print_json(diff.to_json())
    else:
        print_diff(diff)
    return exit_code(diff.verdict, args)
