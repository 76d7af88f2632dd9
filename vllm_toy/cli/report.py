"""`vllm-toy report`."""

import argparse

from vllm_toy.cli.outcome import exit_code, print_json
from vllm_toy.report.summary import summarise
from vllm_toy.report.terminal import print_summary
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    summary = summarise(load_trace(args.trace))
    if args.json:
        print_json(summary.to_json())
    else:
        print_summary(summary)
    return exit_code(summary.verdict, args)
