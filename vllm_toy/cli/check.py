"""`vllm-toy check`."""

import argparse

from vllm_toy.cli.outcome import exit_code, print_json, progress
from vllm_toy.oracle.attention.check import CHECK_KEYWORDS
from vllm_toy.report.terminal import say
from vllm_toy.trace.files import load_case


def run(args: argparse.Namespace) -> int:
    case = load_case(args.file)
    spec = {name: x for name, x in vars(args).items() if name in CHECK_KEYWORDS and x is not None}
    if "max_rows" in spec and case.stage == "attention":
        spec["rows"] = None  # In place of the sample that a saved case names.
    with progress("Checking") as update:
        finding = case.check(**spec, **({"progress": update} if case.stage == "attention" else {}))
    if args.json:
        print_json({**vars(finding), "worst": finding.worst and finding.worst._asdict()})
    else:
        headline, *details = str(finding).split("\n")
        say(headline, verdict=finding.verdict)
        say(*details)
    return exit_code(finding.verdict, args)
