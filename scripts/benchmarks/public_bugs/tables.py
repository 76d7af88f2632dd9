"""Gives each case its outcome, and prints the tables."""

import enum
import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from scripts.benchmarks.measuring import print_table
from scripts.benchmarks.public_bugs import proofs
from scripts.benchmarks.public_bugs.case import Case, Method
from scripts.benchmarks.public_bugs.catalogue import ENTRIES, NUM_SKIPPED, Entry
from scripts.benchmarks.public_bugs.trials import Result, twin_name


class Outcome(enum.StrEnum):
    RIGHT_PART = "caught, with the right part first"
    CAUGHT = "caught, with another part or none first"
    GAP_NAMED = "passed, with a line that names the gap"
    PASSED = "passed, with no such line"
    NOT_JUDGED = "not judged"
    AS_THE_TWIN = "`bug` only where the twin has one"  # It shows nothing, so it is a miss.
    ERROR = "error"
    NOT_LIVE = "not live"
    LIVE = "live"  # Only the proof was asked for.


def _first_new(faulty: Result, twin: Result) -> str | None:
    """The first wrong part that is not wrong in the twin, whose engine may have other bugs."""
    return next((part for part in faulty.wrong if part not in twin.wrong), None)


def _print_alarms(results: Iterable[Result]) -> None:
    """Print the findings on engines with no planted fault. Each is a false alarm or a new bug."""
    for result in {each.same_as or each.name: each for each in results}.values():
        for part, finding in result.wrong.items():
            print(f"{result.same_as or result.name}, {part}: {finding}\n")


def outcome_of(case: Case, faulty: Result, twin: Result) -> Outcome:
    if faulty.error or twin.error:
        return Outcome.ERROR
    if not proofs.differ(faulty.proof, twin.proof, case.tolerance):
        return Outcome.NOT_LIVE
    if faulty.verdict is None or twin.verdict is None:
        return Outcome.LIVE
    if faulty.verdict == "bug":
        first = _first_new(faulty, twin)
        if first is None:
            return Outcome.AS_THE_TWIN
        is_right = any(fnmatch.fnmatchcase(first, part) for part in case.blame)
        return Outcome.RIGHT_PART if is_right else Outcome.CAUGHT
    if faulty.verdict == "unchecked":
        return Outcome.NOT_JUDGED
    is_named = any(re.search(case.gap, line, re.IGNORECASE) for line in faulty.unchecked)
    return Outcome.GAP_NAMED if is_named else Outcome.PASSED


class _Row(NamedTuple):
    entry: Entry
    method: Method
    outcome: Outcome
    faulty: Result
    twin: Result


def print_cases(names: Sequence[str], results: Mapping[str, Result]) -> bool:
    """Print each case and the totals. Return whether every case ran and was live."""
    rows = []
    for name in names:
        entry = ENTRIES[name]
        if entry.case is not None and name in results and twin_name(name) in results:
            pair = results[name], results[twin_name(name)]
            rows.append(_Row(entry, entry.case.method, outcome_of(entry.case, *pair), *pair))
    print_table(
        ["Bug", "Set", "Method", "Outcome", "First part", "Twin", "Fails"], [*map(_describe, rows)]
    )
    counted = [row for row in rows if row.outcome not in (Outcome.NOT_LIVE, Outcome.LIVE)]
    judgeable = [row for row in counted if not row.entry.bug.waits_for]
    if any(row.faulty.verdict for row in counted):
        _print_totals(
            {
                "All": judgeable,
                "Development": [row for row in judgeable if not row.entry.is_held_out],
                "Held out": [row for row in judgeable if row.entry.is_held_out],
                **{x.capitalize(): [row for row in judgeable if row.method == x] for x in Method},
                "Cannot judge yet": [row for row in counted if row.entry.bug.waits_for],
            }
        )
    _print_alarms(row.twin for row in rows)
    listed = [ENTRIES[name].bug for name in names if ENTRIES[name].case is None]
    reasons = Counter(bug.waits_for or "not reproduced" for bug in listed)
    if reasons:
        print(f"Listed, with no case: {', '.join(f'{x} ({n})' for x, n in reasons.items())}.")
    print(f"{NUM_SKIPPED} more reports were skipped, because their cause is not known.")
    return all(row.outcome not in (Outcome.NOT_LIVE, Outcome.ERROR) for row in rows)


def _describe(row: _Row) -> list[str]:
    bug = row.entry.bug
    return [
        f"[{bug.name}]({bug.address})",
        "held out" if row.entry.is_held_out else "development",
        row.method,
        row.outcome,
        _first_new(row.faulty, row.twin) or "",
        row.twin.verdict or "",
        ", ".join(sorted(_failed(row.faulty))),
    ]


def _failed(result: Result) -> set[str]:
    return {*(result.failed_rules or ()), *(result.failed_rules_on_proof or ())}


def _print_totals(columns: Mapping[str, Sequence[_Row]]) -> None:
    def cases(title: str, counts: Callable[[_Row], bool]) -> list[str]:
        return [title, *(f"{sum(map(counts, rows))} of {len(rows)}" for rows in columns.values())]

    def twins(title: str, counts: Callable[[Result], bool]) -> list[str]:
        cells = []
        for rows in columns.values():
            judged = [row.twin for row in rows if row.twin.verdict]
            alarms = {twin.same_as for twin in judged if counts(twin)}
            cells.append(f"{len(alarms)} of {len({twin.same_as for twin in judged})}")
        return [title, *cells]

    def rule(name: str, title: str) -> list[list[str]]:
        def catches(row: _Row, is_best_case: bool) -> bool:
            """A rule catches a bug on prompts that its twin passes."""
            pairs = [(row.faulty.failed_rules, row.twin.failed_rules)]
            if is_best_case:
                pairs.append((row.faulty.failed_rules_on_proof, row.twin.failed_rules_on_proof))
            return any(name in (x or ()) and name not in (twin or ()) for x, twin in pairs)

        return [
            cases(f"{title}: caught", lambda row: catches(row, False)),
            cases(f"{title}: caught, given the proof's prompts", lambda row: catches(row, True)),
            twins(f"{title}: sound twins that fail", lambda twin: name in _failed(twin)),
        ]

    def ours(outcome: Outcome) -> list[str]:
        return cases(f"`verify`: {outcome}", lambda row: row.outcome == outcome)

    others = (Outcome.GAP_NAMED, Outcome.PASSED, Outcome.NOT_JUDGED, Outcome.AS_THE_TWIN)
    table = [
        cases("`verify`: caught", lambda row: row.outcome in (Outcome.RIGHT_PART, Outcome.CAUGHT)),
        *map(ours, (Outcome.RIGHT_PART, *others, Outcome.ERROR)),
        twins("`verify`: sound twins with `bug`", lambda twin: twin.verdict == "bug"),
        *rule("top five", "Top five"),
        *rule("limits", "Logprob limits"),
        cases("Those two could not run", lambda row: row.faulty.failed_rules is None),
    ]
    print_table(["", *columns], table)


def print_sound_runs(names: Sequence[str], results: Mapping[str, Result]) -> bool:
    """Print how many runs got each verdict. Return whether all ran."""
    verdicts = Counter(results[name].verdict or "error" for name in names if name in results)
    print_table(["Verdict", "Sound runs"], [[x, str(n)] for x, n in verdicts.most_common()])
    _print_alarms(results[name] for name in names if name in results)
    return "error" not in verdicts
