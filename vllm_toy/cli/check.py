"""`vllm-toy check`."""

import argparse
import dataclasses

from vllm_toy.cli.output import outcome_of, print_json, progress, write_junit
from vllm_toy.cli.tensor_files import open_case
from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS
from vllm_toy.oracle.registry import OPS
from vllm_toy.report.check_view import finding_case, finding_json, finding_statement, print_finding
from vllm_toy.results.report import PartResult, Report


def spec_flags(args: argparse.Namespace) -> dict[str, object]:
    flags = {name: x for name, x in vars(args).items() if name in CHECK_KEYWORDS and x is not None}
    if "max_rows" in flags:
        flags["rows"] = None  # In place of the sample that a saved case names.
    return flags


def run(args: argparse.Namespace) -> int:
    case, unread = open_case(args.file, spec_flags(args), args.ignore)
    is_part = case.op.name == "part"
    if is_part:
        from vllm_toy.oracle.modules.saved import located  # It imports transformers.

        case = located(case, args.model, args.trust_remote_code)
    elif args.model is not None or args.trust_remote_code:
        raise InputError(f"--model and --trust-remote-code are for a part's case, not {args.file}")
    with progress("Checking") as update:
        finding = case.judge(update)
    outcome = outcome_of(Report(parts=(PartResult(str(args.file), case.op.name, finding),)), args)
    statement = finding_statement(finding, OPS[case.op.name].label, unread, outcome)
    if is_part:
        covered = f"Checked: {case.spec.part}, in {finding.rows:,} rows of one request."
        statement = dataclasses.replace(statement, covered=covered)
    write_junit(args, [finding_case(str(args.file), finding)], statement)
    if args.json:
        print_json(finding_json(finding, statement))
    else:
        print_finding(finding, statement)
    return outcome.exit_code
