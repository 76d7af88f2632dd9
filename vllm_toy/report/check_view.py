"""Shows the finding of a single call, as `vllm-toy check` gives it."""

from collections.abc import Sequence

from vllm_toy.oracle.finding import Finding
from vllm_toy.report import junit, wording
from vllm_toy.report.json_output import JsonObject, finding_fields
from vllm_toy.report.view import Statement
from vllm_toy.report.terminal import say
from vllm_toy.results.report import Outcome


def finding_statement(
    finding: Finding, op: str, unread: Sequence[str], outcome: Outcome
) -> Statement:
    """`op` is the label of the call's op, and `unread` names entries of its file."""
    left_out = ["Not checked: whether this call was given the right inputs."]
    if unread:
        left_out.append(f"Not read from the file: {wording.listed(unread)}.")
    rows = finding.left_out()
    if rows is not None:
        left_out.append(rows)
    if finding.not_exercised:
        left_out.append(f"Not checked, as not exercised: {', '.join(finding.not_exercised)}.")
    headline = str(finding).partition("\n")[0]
    covered = f"Checked: one call of {op}, in {finding.rows:,} rows over all heads."
    return Statement(outcome, headline, covered, left_out)


def finding_json(finding: Finding, statement: Statement) -> JsonObject:
    return finding_fields(finding) | statement.as_json()


def finding_case(name: str, finding: Finding) -> junit.Case:
    headline, *details = str(finding).split("\n")
    return junit.Case(name, finding.verdict, headline, [line.strip() for line in details])


def print_finding(finding: Finding, statement: Statement) -> None:
    headline, *details = str(finding).split("\n")
    say(headline, verdict=finding.verdict)
    said = {line.strip() for line in details}
    say(*details, *(line for line in statement.scope if line not in said))
