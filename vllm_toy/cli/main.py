"""Runs a command. Whatever stops it becomes one line and an exit code, which is never 1."""

import argparse
import contextlib
import ctypes
import importlib
import io
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from vllm_toy.cli.arguments import BAD_INPUT, parse, run_json
from vllm_toy.errors import ToyError, is_out_of_memory
from vllm_toy.report import junit
from vllm_toy.text import printable

_SIGNALLED = 128  # Plus a signal's number, as a shell reports a process that it ended.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_NATIVE_EXIT = "a library ended the process, so there is no verdict. Did memory run out?"
_WITH_LESS_MEMORY = {
    "check": " --max-rows checks a sample of the rows.",
    "inspect": " Try a shorter prompt, or --dtype bfloat16.",
}
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Signalled(KeyboardInterrupt):
    """Raised on a signal, whose number is its argument."""


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    args = argparse.Namespace(command=None, json="--json" in argv)  # Until it is parsed.
    held = io.StringIO()  # JSON is held back, so that an error never follows it with another.
    try:
        args = parse(argv)
        with contextlib.redirect_stdout(held) if args.json else contextlib.nullcontext():
            code = _run(args)
        print(held.getvalue(), end="", flush=True)
        return code
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        number = stop.args[0] if isinstance(stop, _Signalled) else signal.SIGINT
        code = _SIGNALLED + number
        reason = f"the command was stopped by {signal.Signals(number).name}"
    except BaseException as error:  # A library's `sys.exit` or a Rust panic would exit with 1 too.
        if isinstance(error, SystemExit) and args.command is None:  # After --help.
            raise
        code = BAD_INPUT
        reason = _describe(error, args.command)
        sys.stderr.write(_error_line(reason))
        with contextlib.suppress(OSError):  # That file may be what failed.
            _leave_no_verdict(args, reason)
    if args.json:
        sys.stdout.write(_failure_json(args, code, reason, held.getvalue()))
    return code


def _run(args: argparse.Namespace) -> int:
    # If we are killed, an earlier run's XML must not stand in for this one.
    _leave_no_verdict(args, "the command did not finish")
    output = _failure_json(args, BAD_INPUT, _NATIVE_EXIT) if args.json else ""
    with _stopping_cleanly(), _native_exits_as(BAD_INPUT, _error_line(_NATIVE_EXIT), output):
        return importlib.import_module(f"vllm_toy.cli.{args.command}").run(args)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the command as Ctrl-C does, which removes its files."""

    def stop(number: int, frame: object) -> None:
        raise _Signalled(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [x for x in _STOP_SIGNALS if is_main and signal.getsignal(x) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _native_exits_as(code: int, message: str, output: str = "") -> Iterator[None]:
    """Within the block, make C's `exit` end the process with `code`.

    OpenMP and BLAS call `exit(1)` when memory runs out, which would read as a bug. `message` then
    goes to standard error, and `output` to standard output.
    """
    streams = {1: output.encode(), 2: message.encode()}
    is_running = True

    @_Handler
    def on_exit(_: object) -> None:
        if is_running:
            for descriptor, data in streams.items():
                os.write(descriptor, data)
            os._exit(code)

    # Unlike `atexit`, this pair can remove a handler, which must not outlive the interpreter.
    libc = ctypes.CDLL(None)
    owner = ctypes.cast(on_exit, ctypes.c_void_p)
    libc["__cxa_atexit"](on_exit, None, owner)
    try:
        yield
    finally:
        is_running = False
        libc["__cxa_finalize"](owner)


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


def _error_line(reason: str) -> str:
    return f"vllm-toy: error: {printable(reason)}\n"


def _failure_json(args: argparse.Namespace, code: int, reason: str, printed: str = "") -> str:
    """The JSON of a command that failed. It keeps any verdict that `printed` already holds."""
    report: dict[str, object] = {"verdict": None, "summary": reason, **run_json(args)}
    with contextlib.suppress(ValueError):
        report |= json.loads(printed)
    return json.dumps(report | {"exit_code": code, "error": reason}, indent=2) + "\n"


def _leave_no_verdict(args: argparse.Namespace, reason: str) -> None:
    if getattr(args, "junit", None) is not None:
        junit.write_error(args.junit, f"vllm-toy {args.command}", reason)
