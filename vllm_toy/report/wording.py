"""Words that the views of several commands share."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.report.view import Command
from vllm_toy.results.totals import UnknownOp
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.schema import Manifest, Record, Stage

NOTHING_TO_FIX = "Nothing that was checked needs fixing."
UNKNOWN_OP_ADVICE = "Open the trace with the release of vllm_toy, and the ops, that wrote it."
REPRODUCIBLE = ("attention", "rope")


def titles(manifests: Iterable[Manifest]) -> list[str]:
    return list(dict.fromkeys(manifest.title for manifest in manifests))


def replay(case: Path | str) -> str:
    return f"vllm-toy check {shlex.quote(str(case))}"


def reproductions(record: Record) -> list[Command]:
    """The command that replays a saved case, and then the one that exports it, if its op can be."""
    if record.case is None:
        return []
    path = file_of(record, record.case)
    commands = [Command("Reproduce it without the model:", replay(path))]
    if record.stage in REPRODUCIBLE:
        export = f"vllm-toy reproduce {shlex.quote(str(path))}"
        commands.append(Command("Write a reproduction to send away:", export))
    return commands


def finding_lines(finding: Finding) -> list[str]:
    """The finding's headline, its size, and the evidence for each cause."""
    return [line.strip() for line in str(finding).split("\n")]


def with_causes(text: str, causes: Sequence[str]) -> str:
    return f"{text} ({', '.join(causes)})" if causes else text


def failure_in_words(verdict: Verdict) -> str:
    return "A bug" if verdict == Verdict.BUG else "No bug, but precision is lost"


def unknown_op_headline(ops: Mapping[Stage, UnknownOp], verdict: Verdict) -> str | None:
    """A headline, if the records of an unknown op account for this verdict."""
    for name, op in ops.items():
        if op.failures[verdict]:
            return f"{failure_in_words(verdict)} in the op {name!r}, which is not understood."
        if op.without_verdict and verdict == Verdict.UNCHECKED:
            return f"The op {name!r} is not understood and may have failed."
    return None


def short(number: float) -> float:
    """Round to three digits, and make finite, for a page's data."""
    return float(f"{min(number, 1e30):.3g}")
