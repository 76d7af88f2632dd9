"""What commands share: JSON output, progress on standard error, and the way to their outcome."""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.schema import plain
from vllm_toy.trace.verdict import Outcome, Results, conclude

_QUIET_SECONDS = 2.0


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def outcome_of(results: Results, args: argparse.Namespace) -> Outcome:
    """Hand the command's flags to the rule."""
    return conclude(results, fail_on=Verdict(args.fail_on))


def exit_code(verdict: Verdict, args: argparse.Namespace) -> int:
    """Of a run that is a single check."""
    return outcome_of(Results([verdict]), args).exit_code


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total). Without a terminal, slow work prints a line per tenth."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title)
        tenths_shown = 0

        def update(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            tenths = 10 * done // total
            is_slow = (bar.tasks[0].elapsed or 0) > _QUIET_SECONDS
            if is_slow and tenths > tenths_shown and not console.is_terminal:
                tenths_shown = tenths
                console.print(f"{title}: {10 * tenths}%", highlight=False)

        yield update
