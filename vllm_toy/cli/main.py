"""Runs a command. Whatever stops it becomes one line and an exit code, which is never 1."""

import argparse
import contextlib
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from vllm_toy.cli.arguments import BAD_INPUT, parse
from vllm_toy.cli.native_exits import native_exits_as
from vllm_toy.errors import ToyError, is_out_of_memory
from vllm_toy.report import junit
from vllm_toy.text import printable

# As a shell reports a process that these signals ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141
_NATIVE_EXIT = (
    "vllm-toy: error: a library ended the process, so there is no verdict. Did memory run out?"
)
_WITH_LESS_MEMORY = {
    "check": " --max-rows checks a sample of the rows.",
    "inspect": " Try a shorter prompt, or --dtype bfloat16.",
}


def _describe(error: BaseException, command: str) -> str:
    text = str(error).strip()
    if is_out_of_memory(error):
        detail = f" ({type(error).__name__}: {text.splitlines()[0]})" if text else ""
        advice = _WITH_LESS_MEMORY.get(command, "")
        return f"out of memory, so there is no verdict{detail}.{advice}"
    if isinstance(error, ToyError | OSError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"unexpected {type(error).__name__} at {place.filename}:{place.lineno}, "
        f"so there is no verdict: {text}"
    )


def _leave_no_verdict(args: argparse.Namespace, reason: str) -> None:
    if getattr(args, "junit", None) is not None:
        junit.write_error(args.junit, f"vllm-toy {args.command}", reason)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        # If we are killed, an earlier run's XML must not stand in for this one.
        _leave_no_verdict(args, "the command did not finish")
        with native_exits_as(BAD_INPUT, _NATIVE_EXIT):
            command = importlib.import_module(f"vllm_toy.cli.{args.command}")
            return command.run(args)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BaseException as error:  # A library's `sys.exit` or a Rust panic would exit with 1 too.
        reason = _describe(error, args.command)
    print(f"vllm-toy: error: {printable(reason)}", file=sys.stderr)
    with contextlib.suppress(OSError):  # That file may be what failed.
        _leave_no_verdict(args, reason)
    return BAD_INPUT
