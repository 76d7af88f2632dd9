"""`vllm-toy check`."""

import argparse

from vllm_toy.cli.outcome import exit_code, print_json, progress
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS
from vllm_toy.report.terminal import say
from vllm_toy.trace.case_files import load_case


def run(args: argparse.Namespace) -> int:
    flags = {name: x for name, x in vars(args).items() if name in CHECK_KEYWORDS and x is not None}
    if "max_rows" in flags:
        flags["rows"] = None  # In place of the sample that a saved case names.
    case = load_case(args.file, flags)
    with progress("Checking") as update:
        finding = case.judge(update)
    if args.json:
        worst = None if finding.worst is None else finding.worst._asdict()
        print_json({**vars(finding), "worst": worst})
    else:
        headline, *details = str(finding).split("\n")
        say(headline, verdict=finding.verdict)
        say(*details)
    return exit_code(finding.verdict, args)
