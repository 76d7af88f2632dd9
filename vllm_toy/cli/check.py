"""`vllm-toy check`: judges one call from saved tensors, or replays a saved case."""

import argparse
from collections.abc import Iterator, Sequence

from vllm_toy.cli.output import outcome_of, present, progress
from vllm_toy.cli.tensor_files import open_case
from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.spec import CHECK_KEYWORDS
from vllm_toy.oracle.finding import Finding
from vllm_toy.oracle.registry import OPS
from vllm_toy.report.check_view import CheckView
from vllm_toy.results.report import PartResult, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import listed


def spec_flags(args: argparse.Namespace) -> dict[str, object]:
    flags = {name: x for name, x in vars(args).items() if name in CHECK_KEYWORDS and x is not None}
    if "max_rows" in flags:
        flags["rows"] = None  # In place of the sample that a saved case names.
    return flags


def run(args: argparse.Namespace) -> int:
    case, unread = open_case(args.file, spec_flags(args), args.ignore)
    is_part = case.op.name == "part"
    if is_part:
        from vllm_toy.oracle.modules.op import located  # It imports transformers.

        case = located(case, args.model, args.trust_remote_code)
    elif args.model is not None or args.trust_remote_code:
        raise InputError(f"--model and --trust-remote-code are for a part's case, not {args.file}")
    with progress("Checking") as update:
        finding = case.judge(update)
    if is_part:
        covered = f"Checked: {case.spec.part}, in {finding.rows:,} rows of one request."
    else:
        op = OPS[case.op.name].label
        covered = f"Checked: one call of {op}, in {finding.rows:,} rows over all heads."
    call = PartResult(str(args.file), case.op.name, finding)
    report = Report(parts=(call,), unchecked=tuple(_skipped(finding, unread)))
    return present(CheckView(report, outcome_of(report, args), covered), args).exit_code


def _skipped(finding: Finding, unread: Sequence[str]) -> Iterator[Skipped]:
    yield Skipped(Reason.OUT_OF_SCOPE, "whether this call was given the right inputs")
    if unread:
        yield Skipped(Reason.UNREAD_INPUT, listed(unread))
    if rows := finding.left_out():
        yield Skipped(Reason.ROWS_LEFT_OUT, rows)
    if finding.not_exercised:
        features = ", ".join(finding.not_exercised)
        yield Skipped(Reason.NOT_EXERCISED, features, "these inputs give the same result without")
