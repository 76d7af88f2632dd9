"""What commands share: JSON output, progress on standard error, and exit codes."""

import argparse
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress

from vllm_toy.oracle.finding import Verdict
from vllm_toy.trace.schema import plain

_QUIET_SECONDS = 2.0


def print_json(value: Any) -> None:
    print(json.dumps(plain(value), indent=2))


def exit_code(verdict: Verdict, args: argparse.Namespace) -> int:
    if verdict == Verdict.UNCHECKED:
        return 3
    return int(verdict.severity >= Verdict(args.fail_on).severity)


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total). Without a terminal, slow work prints a line per tenth."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, shown = bar.add_task(title), 0

        def update(done: int, total: int) -> None:
            nonlocal shown
            bar.update(task, completed=done, total=total)
            tenths, slow = 10 * done // total, (bar.tasks[0].elapsed or 0) > _QUIET_SECONDS
            if slow and tenths > shown and not console.is_terminal:
                shown = tenths
                console.print(f"{title}: {10 * tenths}%", highlight=False)

        yield update
