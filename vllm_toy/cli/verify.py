"""`vllm-toy verify`."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_toy.cli.images import open_picture
from vllm_toy.cli.outcome import outcome_of, print_json, write_junit
from vllm_toy.cli.prompt_files import Prompt, read_prompts
from vllm_toy.cli.steps import steps
from vllm_toy.errors import InputError
from vllm_toy.report import verify_wording
from vllm_toy.report.verify_output import verification_cases, verification_json
from vllm_toy.report.verify_page import verification_page
from vllm_toy.report.verify_terminal import print_verification
from vllm_toy.text import printable
from vllm_toy.verify.conclusion import results_of
from vllm_toy.verify.engines import Verified, launcher, verify_in_engines
from vllm_toy.verify.job import Job


def run(args: argparse.Namespace) -> int:
    prompts = [*args.prompt, *(prompt for path in args.prompts for prompt in read_prompts(path))]
    if args.html is not None:
        _require_folder(args.html.parent, args.html)
        if args.html.is_dir():
            raise InputError(f"cannot write {args.html}: it is a folder")
    verified = _in_engines(args, prompts) if args.url is None else _at_a_server(args, prompts)
    return present(verified, args)


def present(verified: Verified, args: argparse.Namespace) -> int:
    found, narrowed = verified
    outcome = outcome_of(results_of(found), args)
    statement = verify_wording.statement(found, outcome)
    if args.json:
        print_json(verification_json(found, statement, narrowed))
    else:
        print_verification(found, statement, narrowed)
    write_junit(args, verification_cases(found, narrowed), statement)
    if args.html is not None:
        verification_page(found, statement, narrowed).save(args.html)
    return outcome.exit_code


def _require_folder(folder: Path, target: Path) -> None:
    """A bad path should not wait for the end of a long run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"{folder} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {target}: {reason}") from None


def _in_engines(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Verified:
    pictures = [open_picture(path) for path in args.image]
    if args.save is not None:
        _require_folder(args.save, args.save)
    logs = Path(tempfile.mkdtemp(prefix="vllm-toy-verify-"))
    print(f"vLLM's logs go to {printable(logs)}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=logs) as inputs, steps() as progress:
        paths = [os.path.join(inputs, f"{index}.png") for index in range(len(pictures))]
        for picture, path in zip(pictures, paths, strict=True):
            picture.save(path)
        save = str(args.save or logs)
        job = Job(args.model, tuple(args.engine_flags), tuple(prompts), tuple(paths), save)
        return verify_in_engines(job, launcher(logs, progress), args.narrow, tuple(_inputs(args)))


def _inputs(args: argparse.Namespace) -> Iterator[str]:
    for name in ("prompt", "prompts", "image"):
        yield from (f"--{name}={value}" for value in getattr(args, name))


def _at_a_server(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Verified:
    reasons = {
        "narrow": "a running server cannot be restarted",
        "image": "the completions API takes no images",
        "save": "a server's parts cannot be seen",
    }
    for name, reason in reasons.items():
        if getattr(args, name):
            raise InputError(f"--{name} does not go with --url: {reason}")
    # These load torch, which the engines' own processes make needless otherwise.
    from vllm_toy.cli.server_flags import server_flags
    from vllm_toy.verify.remote import verify_server

    flags = server_flags(args.engine_flags)
    with steps() as progress:
        return Verified(verify_server(args.url, args.model, flags, prompts, progress))
