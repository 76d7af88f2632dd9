"""`vllm-toy report`."""

import argparse
from collections.abc import Sequence

from vllm_toy.cli.output import outcome_of, print_json, write_junit
from vllm_toy.report import summary_wording
from vllm_toy.report.json_output import summary_json
from vllm_toy.report.page import summary_page
from vllm_toy.report.summary_cases import summary_cases
from vllm_toy.report.terminal import print_summary
from vllm_toy.results.report import Outcome
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import Trace, load_trace


def present(
    trace: Trace,
    args: argparse.Namespace,
    tokens: Sequence[str] = (),
    trace_path: str | None = None,
    request: str | None = None,
) -> Outcome:
    """`tokens` label keys on the page. `trace_path` goes into the JSON."""
    summary = summarise(trace, by_head=args.html is not None, request=request)
    outcome = outcome_of(summary.results, args)
    statement = summary_wording.statement(summary, outcome)
    write_junit(args, summary_cases(summary), statement)
    if args.html is not None:
        summary_page(summary, statement, tokens).save(args.html)
    if args.json:
        report = summary_json(summary, statement)
        if trace_path is not None:
            report["trace_path"] = trace_path
        print_json(report)
    else:
        print_summary(summary, statement)
    return outcome


def run(args: argparse.Namespace) -> int:
    return present(load_trace(args.trace), args, request=args.request).exit_code
