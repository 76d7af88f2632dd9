"""What the commands share: concluding by their flags, showing a view, and progress."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

from vllm_toy.cli.arguments import run_json
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import junit
from vllm_toy.report.json_output import as_json
from vllm_toy.report.page import render
from vllm_toy.report.terminal import print_view
from vllm_toy.report.view import View
from vllm_toy.results.report import Demands, Outcome, Report, conclude
from vllm_toy.text import printable
from vllm_toy.trace.schema import plain

_QUIET_SECONDS = 2.0


def outcome_of(report: Report, args: argparse.Namespace) -> Outcome:
    """Hand the command's flags to the rule. A command of one check has no flags for coverage."""
    names = {field.name for field in dataclasses.fields(Demands)}
    demands = Demands(**{name: value for name, value in vars(args).items() if name in names})
    return conclude(report, Verdict(args.fail_on), demands)


def present(view: View, args: argparse.Namespace, **more: object) -> Outcome:
    """Show a view in every form that the flags ask for. `more` sets keys of the JSON."""
    try:
        if args.junit is not None:
            junit.write(args.junit, f"vllm-toy {args.command}", view)
        if getattr(args, "html", None) is not None:
            render(view).save(args.html)
    finally:  # A file that cannot be written must not cost the verdict of a long run.
        if args.json:
            print_json(as_json(view) | run_json(args) | more)
        else:
            print_view(view)
    return view.outcome


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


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


@contextlib.contextmanager
def steps() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of (title, done, total). A total of 0 gives the step a line and no bar."""
    current: str | None = None
    update: Callable[[int, int], None] | None = None
    with contextlib.ExitStack() as bars:

        def show(title: str, done: int, total: int) -> None:
            nonlocal current, update
            if title != current:
                bars.close()
                current = title
                update = None
                print(f"{printable(title)} ...", file=sys.stderr, flush=True)
            if total:
                update = update or bars.enter_context(progress(title))
                update(done, total)

        yield show
