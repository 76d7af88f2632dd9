"""`vllm-toy control`."""

import argparse

from vllm_toy.cli.output import print_json
from vllm_toy.errors import InputError
from vllm_toy.report.control import control_json, print_control
from vllm_toy.results.report import ExitCode
from vllm_toy.settings import OPTIONS
from vllm_toy.trace.steering import Steering

_SETTINGS = {"budget": "shadow_budget", "requests": "shadow_requests"}


def _changes(args: argparse.Namespace) -> dict[str, object]:
    options = {option.name: option for option in OPTIONS}
    changes: dict[str, object] = {} if args.paused is None else {"paused": args.paused}
    for flag, setting in _SETTINGS.items():
        text = getattr(args, flag)
        if text is not None:
            changes[flag] = options[setting].parse(text, f"--{flag}")
    return changes


def run(args: argparse.Namespace) -> int:
    changes = _changes(args)
    if not args.wait >= 0:
        raise InputError(f"--wait must be a number of seconds, not {args.wait}")
    steering = Steering(args.trace)
    if changes:
        steering.change(changes)
        steering.wait(args.wait)
    state = steering.state()
    if args.json:
        print_json(control_json(state))
    else:
        print_control(state, is_new=bool(changes))
    is_in_doubt = state.stopped or (changes and state.waiting)
    return ExitCode.UNCHECKED if is_in_doubt else ExitCode.PASSED
