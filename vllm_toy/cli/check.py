"""`vllm-toy check`."""

import argparse

from vllm_toy.cli.outcome import outcome_of, print_json, progress, write_junit
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS
from vllm_toy.oracle.registry import OPS
from vllm_toy.report.finding import finding_case, finding_json, finding_statement, print_finding
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.verdict import Results


def run(args: argparse.Namespace) -> int:
    flags = {name: x for name, x in vars(args).items() if name in CHECK_KEYWORDS and x is not None}
    if "max_rows" in flags:
        flags["rows"] = None  # In place of the sample that a saved case names.
    case = load_case(args.file, flags)
    with progress("Checking") as update:
        finding = case.judge(update)
    outcome = outcome_of(Results([finding.verdict]), args)
    is_sample = "max_rows" in flags or "rows" in case.stored_tensors
    statement = finding_statement(finding, OPS[case.op.name].label, is_sample, outcome)
    write_junit(args, [finding_case(str(args.file), finding)], statement)
    if args.json:
        print_json(finding_json(finding, statement))
    else:
        print_finding(finding, statement)
    return outcome.exit_code
