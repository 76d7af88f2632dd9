"""`vllm-toy reproduce`."""

import argparse
import shlex

from vllm_toy.cli.check import spec_flags
from vllm_toy.cli.output import print_json, progress
from vllm_toy.cli.tensor_files import open_case
from vllm_toy.errors import InputError
from vllm_toy.report.reproduction.choice import first_case, origin_of
from vllm_toy.report.reproduction.folder import SCRIPT, require_reproducible, write_reproduction
from vllm_toy.report.terminal import say
from vllm_toy.trace.reader import load_trace

_PRIVACY = "It holds no prompt text or token id, but activations can still reveal a prompt."


def run(args: argparse.Namespace) -> int:
    path = args.source.expanduser()
    if path.is_dir():
        path = first_case(load_trace(path), args.request)
    elif args.request is not None:
        raise InputError(f"--request is for a trace, and {path} is not a directory")
    case = open_case(path, spec_flags(args), args.ignore).case
    require_reproducible(case)
    with progress("Checking") as update:
        finding = case.judge(update)
    folder = args.out.expanduser()
    write_reproduction(case, finding, folder, origin_of(path))
    script = str(folder / SCRIPT)
    if args.json:
        found = {"verdict": finding.verdict, "causes": finding.causes}
        print_json({"folder": str(folder), "script": script, "case": str(path), **found})
    else:
        say(f"From {path}:")
        say(str(finding).partition("\n")[0], verdict=finding.verdict)
        say(f"Wrote {folder}. With torch and safetensors, run: python {shlex.quote(script)}")
        say(_PRIVACY)
    return 0
