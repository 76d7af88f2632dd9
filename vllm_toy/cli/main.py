"""Runs a command, and turns refusals into one line and an exit code."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from vllm_toy.cli.arguments import BAD_INPUT, parser
from vllm_toy.errors import ToyError
from vllm_toy.text import printable

# As a shell reports a process that these signals ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser().parse_args(argv)
    try:
        command = importlib.import_module(f"vllm_toy.cli.{args.command}")
        return command.run(args)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (ToyError, OSError) as error:
        print(f"vllm-toy: error: {printable(error)}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
