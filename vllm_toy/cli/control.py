"""`vllm-toy control`: shows or changes what running workers check."""

import argparse

from vllm_toy.cli.output import print_json
from vllm_toy.errors import InputError
from vllm_toy.report import wording
from vllm_toy.report.terminal import say
from vllm_toy.report.view import JsonObject
from vllm_toy.results.report import ExitCode
from vllm_toy.settings import OPTIONS
from vllm_toy.text import counted
from vllm_toy.trace.control import Control, Controller, ControlState

_SETTINGS = {"budget": "shadow_budget", "requests": "shadow_requests"}


def run(args: argparse.Namespace) -> int:
    changes = _changes(args)
    if not args.wait >= 0:
        raise InputError(f"--wait must be a number of seconds, not {args.wait}")
    controller = Controller(args.trace)
    if changes:
        controller.change(changes)
        controller.wait(args.wait)
    state = controller.state()
    if args.json:
        print_json(_state_json(state))
    else:
        _print_state(state, is_new=bool(changes))
    is_in_doubt = state.stopped or (changes and state.waiting)
    return ExitCode.UNCHECKED if is_in_doubt else ExitCode.PASSED


def _changes(args: argparse.Namespace) -> dict[str, object]:
    options = {option.name: option for option in OPTIONS}
    changes: dict[str, object] = {} if args.paused is None else {"paused": args.paused}
    for flag, setting in _SETTINGS.items():
        text = getattr(args, flag)
        if text is not None:
            changes[flag] = options[setting].parse(text, f"--{flag}")
    return changes


def _state_json(state: ControlState) -> JsonObject:
    control = state.control or Control()
    budget = state.started_with("shadow_budget") if control.budget is None else control.budget
    requests = control.requests
    return {
        # A worker keeps what a control file asked for, also once that file is deleted.
        "paused": control.paused if state.control else any(x.status.paused for x in state.workers),
        "budget": budget,
        "requests": state.started_with("shadow_requests") if requests is None else requests,
        "as_started": state.control is None,
        "workers": [str(run.path) for run in state.workers],
        "waiting": [str(run.path) for run in state.waiting],
        "stopped": [str(run.path) for run in state.stopped],
    }


def _print_state(state: ControlState, is_new: bool) -> None:
    values = _state_json(state)
    settings = (
        f"{'paused' if values['paused'] else 'checking'}, with a budget of {values['budget']}; "
        f"requests that may ask for a full check: {values['requests'] or 0} a minute"
    )
    workers = counted(len(state.workers), "worker")
    say(*wording.titles(run.manifest for run in state.workers))
    stopped = state.stopped
    if len(stopped) == len(state.workers):
        say("No worker is running, so nothing is checked. The next start follows its own flags.")
    elif stopped:
        ranks = ", ".join(str(run.manifest.rank) for run in stopped)
        say(f"Of {workers}, these ranks are not running: {ranks}.")
    elif any(run.manifest.is_starting for run in state.workers):
        say("The server is still starting, so nothing is checked yet.")
    elif state.control is None:
        say(f"As started: {settings}.")
    elif not state.waiting:
        say(f"{'Now' if is_new else 'Last set'}: {settings}.", f"Acknowledged by {workers}.")
    elif len(state.waiting) < len(state.workers):
        ranks = ", ".join(str(run.manifest.rank) for run in state.waiting)
        say(f"Asked for: {settings}.", f"Of {workers}, these ranks have not acknowledged: {ranks}.")
    else:
        say(
            f"Asked for: {settings}.",
            "No worker has acknowledged it. Is the server running, and writing to this directory? "
            "A server that starts later follows its own flags.",
        )
