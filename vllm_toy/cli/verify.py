"""`vllm-toy verify`: judges a model in engines that it starts, or on a running server."""

import argparse
import base64
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vllm_toy.cli.output import outcome_of, present, steps
from vllm_toy.cli.request_files import Prompt, read_picture, read_prompts
from vllm_toy.errors import InputError
from vllm_toy.report.verify_view import VerifyView
from vllm_toy.results.report import Report
from vllm_toy.text import printable
from vllm_toy.verification.engines import Verified, launcher, verify_in_engines
from vllm_toy.verification.launching import EngineJob
from vllm_toy.verification.scratch import scratch_folder

if TYPE_CHECKING:
    from vllm_toy.verification.remote import ServerFlags


def run(args: argparse.Namespace) -> int:
    prompts: list[Prompt] = [{"prompt": text} for text in args.prompt]
    prompts += [prompt for path in args.prompts for prompt in read_prompts(path)]
    if args.html is not None:
        _require_folder(args.html.parent, args.html)
        if args.html.is_dir():
            raise InputError(f"cannot write {args.html}: it is a folder")
    check = _in_engines if args.url is None else _at_a_server
    report, narrowed = check(args, prompts)
    return present(VerifyView(report, outcome_of(report, args), narrowed), args).exit_code


def _require_folder(folder: Path, target: Path) -> None:
    """Refuse a path that cannot be written now, and not at the end of a long run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"{folder} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {target}: {reason}") from None


def _in_engines(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Verified:
    if args.prompt_logprobs:
        raise InputError("--prompt-logprobs needs --url; an engine is asked wherever that is safe")
    images = tuple(_as_png(path) for path in args.image)
    if args.save is not None:
        _require_folder(args.save, args.save)
    logs = Path(tempfile.mkdtemp(prefix="vllm-toy-verify-"))
    print(f"vLLM's logs go to {printable(logs)}", file=sys.stderr)
    # A case holds its prompt. So unless --save asks for it, only a run that ends keeps one.
    with scratch_folder() as scratch, steps() as progress:
        save = str(args.save or scratch)
        flags = tuple(args.engine_flags)
        job = EngineJob(args.model, flags, tuple(prompts), images, save, timeout=args.timeout)
        launch = launcher(logs, progress)
        found, narrowed = verify_in_engines(job, launch, args.narrow, tuple(_inputs(args)))
        return Verified(found if args.save else _with_cases_in(logs, found), narrowed)


def _as_png(path: Path) -> str:
    picture = read_picture(path)
    file = io.BytesIO()
    picture.save(file, "PNG", exif=picture.info["exif"])
    return base64.b64encode(file.getvalue()).decode()


def _with_cases_in(folder: Path, found: Report) -> Report:
    parts = [replace(x, case=x.case and str(shutil.move(x.case, folder))) for x in found.parts]
    return replace(found, parts=tuple(parts))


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
    # This loads torch, which the engines' own processes make needless otherwise.
    from vllm_toy.verification.remote import ServerJob, verify_server

    flags = _server_flags(args.engine_flags)
    job = ServerJob(args.url, args.model, flags, prompts, args.prompt_logprobs, args.timeout)
    with steps() as progress:
        return Verified(verify_server(job, progress))


def _server_flags(flags: Sequence[str]) -> "ServerFlags":
    """Read those of vLLM's flags that say how the server was started."""
    from vllm_toy.verification.remote import DTYPES, ServerFlags

    parser = _ServerFlagParser(
        add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    known = [
        parser.add_argument("--served-model-name"),
        parser.add_argument("--dtype", choices=("auto", *DTYPES)),
        parser.add_argument("--kv-cache-dtype"),
        parser.add_argument("--quantization", "-q"),
        parser.add_argument("--revision"),
        parser.add_argument("--hf-overrides", type=json_object),
        parser.add_argument("--trust-remote-code", action="store_true"),
        parser.add_argument("--max-model-len", type=positive),
        parser.add_argument("--max-num-batched-tokens", type=positive),
        parser.add_argument("--block-size", type=positive),
        parser.add_argument("--masked-token-ids", type=int, nargs="+"),
    ]
    args, others = parser.parse_known_args(flags)
    if others:
        names = ", ".join(action.option_strings[0] for action in known)
        raise InputError(
            f"{others[0]} has no effect on a running server. With --url, these say how it was "
            f"started: {names}"
        )
    return ServerFlags(**vars(args))


class _ServerFlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def json_object(text: str) -> dict[str, object]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value
