"""Words that the reports of a trace, of a diff and of `verify` share."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.skipped import Skipped
from vllm_toy.results.totals import UnknownOp
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.schema import Manifest, Record, Stage

NOTHING_TO_FIX = "Nothing that was checked needs fixing."
UNKNOWN_OP_ADVICE = "Open the trace with the release of vllm_toy, and the ops, that wrote it."
REPRODUCIBLE = ("attention", "rope")
_MAX_NAMES = 6


class Command(NamedTuple):
    """A page gives it a block with a copy button."""

    purpose: str
    line: str


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str]) -> str:
    """The JSON has all of them."""
    shown = ", ".join(names[:_MAX_NAMES])
    return shown if len(names) <= _MAX_NAMES else f"{shown} and {len(names) - _MAX_NAMES:,} more"


def missing(gaps: Iterable[Skipped]) -> list[str]:
    return [f"Missing: {gap.what}." for gap in gaps]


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


def reproduction_hints(record: Record) -> list[str]:
    """The same for the terminal, in fewer words."""
    openings = ("Reproduce it", "For a script to send away")
    pairs = zip(openings, reproductions(record), strict=False)
    return [f"{opening}: {command.line}" for opening, command in pairs]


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


def unknown_op_caveats(ops: Mapping[Stage, UnknownOp]) -> list[str]:
    return [_unknown_op_caveat(name, op) for name, op in ops.items()]


def _unknown_op_caveat(name: Stage, op: UnknownOp) -> str:
    parts = [f"Records of the op {name!r}, which is not understood: {op.records:,}"]
    parts += [f"{count:,} with the verdict {verdict}" for verdict, count in op.failures.items()]
    if op.first_failing_layer:
        parts.append(f"the first failure is in {op.first_failing_layer}")
    if op.without_verdict:
        parts.append(f"{op.without_verdict:,} with no readable verdict, which rules out a pass")
    return "; ".join(parts)
