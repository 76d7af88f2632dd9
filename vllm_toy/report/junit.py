"""Renders a view as JUnit XML, with a failure or an error exactly if the exit code is not 0."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.view import ResultView, View
from vllm_toy.results.report import ExitCode, Outcome
from vllm_toy.text import printable

_WHOLE_RUN = "verdict"
_MARK_OF_RUN = {ExitCode.FAILED: "failure", ExitCode.UNCHECKED: "error"}
_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def write(path: Path, suite: str, view: View) -> None:
    """Write a test case for each result, and a last one for the whole run with its scope."""
    outcome = view.outcome
    elements = [_test_case(suite, each, _mark(each.verdict, outcome)) for each in view.results()]
    whole = ResultView(_WHOLE_RUN, outcome.verdict, view.headline, view.scope)
    elements.append(_test_case(suite, whole, _MARK_OF_RUN.get(outcome.exit_code)))
    _save(path, suite, elements)


def write_error(path: Path, suite: str, message: str) -> None:
    """Write the file of a command that came to no verdict."""
    whole = ResultView(_WHOLE_RUN, Verdict.UNCHECKED, message)
    _save(path, suite, [_test_case(suite, whole, "error")])


def _mark(verdict: Verdict, outcome: Outcome) -> str | None:
    if verdict == Verdict.UNCHECKED:
        return "skipped"
    return "failure" if verdict in outcome.failing else None


def _test_case(suite: str, case: ResultView, mark: str | None) -> Element:
    element = Element("testcase", classname=printable(suite), name=printable(case.name))
    headline = case.message
    if not headline.startswith((f"{case.verdict}:", f"{case.verdict} (")):
        headline = f"{case.verdict}: {headline}" if headline else case.verdict
    # XML cannot hold most control characters, even escaped.
    text = "\n".join(printable(line) for line in (headline, *case.lines, *case.commands))
    if mark is None:
        SubElement(element, "system-out").text = text
    else:
        message = printable(case.message)
        SubElement(element, mark, type=str(case.verdict), message=message).text = text
    return element


def _save(path: Path, suite: str, cases: Sequence[Element]) -> None:
    counts = {"tests": str(len(cases))}
    for counter, mark in _COUNTERS.items():
        counts[counter] = str(sum(case.find(mark) is not None for case in cases))
    root = Element("testsuites", counts)
    SubElement(root, "testsuite", counts, name=printable(suite)).extend(cases)
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
