"""The bugs of all trackers, each with its case and its side of the split."""

import importlib
from typing import NamedTuple

from scripts.benchmarks.public_bugs.case import Bug, Case, is_held_out

_TRACKERS = (f"{__package__}.upstream", f"{__package__}.ports")


class Entry(NamedTuple):
    bug: Bug
    case: Case | None  # None if the bug is listed and has not been reproduced.
    is_held_out: bool


def _entries() -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for tracker in _TRACKERS:
        cases = dict(importlib.import_module(f"{tracker}.cases").CASES)
        for number, bug in enumerate(importlib.import_module(f"{tracker}.bugs").BUGS, 1):
            if bug.name in entries:
                raise ValueError(f"Two bugs are named {bug.name}.")
            entries[bug.name] = Entry(bug, cases.pop(bug.name, None), is_held_out(number))
        if cases:
            raise ValueError(f"These cases have no bug in {tracker}: {', '.join(cases)}.")
    return entries


ENTRIES = _entries()
NUM_SKIPPED = sum(len(importlib.import_module(f"{x}.bugs").SKIPPED) for x in _TRACKERS)
