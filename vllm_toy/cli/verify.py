"""`vllm-toy verify`: judges engines that it starts, a recording of them, or a running server."""

import argparse
import functools
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from vllm_toy.cli.arguments import parse, run_json
from vllm_toy.cli.output import outcome_of, present, print_json, steps
from vllm_toy.cli.request_files import Prompt, read_picture, read_prompts
from vllm_toy.errors import InputError, ToyError
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import own_error
from vllm_toy.report.json_output import skipped_fields
from vllm_toy.report.verify_view import VerifyView
from vllm_toy.results.report import Outcome, Report, conclude_recording
from vllm_toy.text import counted, printable
from vllm_toy.trace.engine_runs import (
    EngineRun,
    RecordedRun,
    finish_recording,
    new_recording,
    open_recording,
)
from vllm_toy.trace.schema import installed_versions
from vllm_toy.verification.chat_flags import add_chat_flags, chat_options_in, json_object
from vllm_toy.verification.engines import (
    Judge,
    Launcher,
    Verified,
    ask_engines,
    judge_engines,
    launcher,
    losses_of,
    verify_in_engines,
)
from vllm_toy.verification.estimate import RequestSize
from vllm_toy.verification.exchange import Progress
from vllm_toy.verification.launching import EngineJob, PlannedRun
from vllm_toy.verification.scratch import scratch_folder

if TYPE_CHECKING:
    from vllm_toy.verification.judge_run import Location
    from vllm_toy.verification.remote import ServerFlags

_ASKS = ("prompt", "prompts", "image", "context", "quick", "prompt_logprobs", "timeout")
_JUDGES = ("narrow", "save", "reference_device", "html", "junit", "fail_on")
_DEMANDS = ("min_coverage", "max_errors", "allow_incomplete")
# For each way to run, the options that make no sense with it, and why.
_CONFLICTS = {
    "url": {
        "narrow": "a running server cannot be restarted",
        "image": "a server takes pictures in a chat, so give one with --prompts and --stress",
        "save": "a server's parts cannot be seen",
        "context": "a long prompt is judged by its parts, and a server's cannot be seen",
        **dict.fromkeys(("record", "recorded"), "a recording is of an engine that verify starts"),
    },
    "record": {
        "recorded": "without either, verify does both",
        **dict.fromkeys((*_JUDGES, *_DEMANDS), "it judges nothing"),
    },
    "recorded": dict.fromkeys((*_ASKS, "narrow", "no_reference"), "it asks no engine"),
}


def run(args: argparse.Namespace) -> int:
    _refuse_conflicts(args)
    prompts: list[Prompt] = [{"prompt": text} for text in args.prompt]
    prompts += read_prompts(*args.prompts)
    if args.record is not None:
        return _record(args, prompts).exit_code
    if args.html is not None:
        _require_folder(args.html.parent, args.html)
        if args.html.is_dir():
            raise InputError(f"cannot write {args.html}: it is a folder")
    if args.save is not None:
        _require_folder(args.save, args.save)
    args.reference_device = _present_device(args.reference_device)
    if args.recorded is not None:
        return _judge_a_recording(args).exit_code
    check = _in_engines if args.url is None else _at_a_server
    report, narrowed = check(args, prompts)
    return present(VerifyView(report, outcome_of(report, args), narrowed), args).exit_code


def _refuse_conflicts(args: argparse.Namespace) -> None:
    defaults = vars(parse(["verify", "MODEL"]))
    given = {name for name, default in defaults.items() if getattr(args, name) != default}
    for mode, reasons in _CONFLICTS.items():
        for name, reason in reasons.items():
            if {mode, name} <= given:
                raise InputError(f"--{name.replace('_', '-')} does not go with --{mode}: {reason}")
    if args.stress and args.url is None:
        raise InputError("--stress needs --url; an engine that verify starts gets all requests")
    if args.prompt_logprobs and args.url is None:
        raise InputError("--prompt-logprobs needs --url; an engine is asked wherever that is safe")


def _present_device(name: str | None) -> str:
    if name is None:
        return "cpu"
    from vllm_toy.reference.device import device_named  # It loads torch, as all judging does.

    return str(device_named(name))


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _require_folder(folder: Path, target: Path) -> None:
    """Refuse a path that cannot be written now, and not at the end of a long run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = f"{folder} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {target}: {reason}") from None


def _in_engines(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Verified:
    job = _job(args, prompts)
    logs = _new_logs()
    # A case holds its prompt. So unless --save asks for it, only a run that ends keeps one.
    with scratch_folder() as scratch, steps() as progress:
        launch = _launcher(args, logs, scratch, progress)
        judge = _judge(args, progress)
        save = args.save or scratch
        extras = tuple(_own_flags(args))
        found, narrowed = verify_in_engines(job, launch, judge, save, args.narrow, extras)
        return Verified(found if args.save else _with_cases_in(lambda: logs, found), narrowed)


def _record(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Outcome:
    job = _job(args, prompts)
    with new_recording(args.record), steps() as progress:
        runs = ask_engines(job, _launcher(args, _new_logs(), args.record, progress))
        finish_recording(args.record, runs)
    losses = [loss for run, _ in runs for loss in losses_of(run)]
    outcome = conclude_recording(losses)
    requests = counted(len(runs[0].run.answers), "request")
    engines = "one engine" if len(runs) == 1 else "two engines"
    summary = f"Recorded {requests} on {engines} in {args.record}. Nothing has been judged."
    if losses:
        summary += " The recording is incomplete, so it may show a bug, but cannot pass."
    words = [args.model, "--recorded", str(args.record), *_location_flags(runs[0].run)]
    command = shlex.join(["vllm-toy", "verify", *words])
    if args.json:
        fields = {"verdict": None, "exit_code": outcome.exit_code, "summary": summary}
        more = {"recording": str(args.record), "next": command}
        gaps = {"unchecked": list(map(skipped_fields, losses))}
        print_json(fields | more | gaps | run_json(args))
    else:
        lines = [summary, *(f"Lost: {loss}" for loss in losses), *runs[0].run.notes]
        lines += ["To judge it, on any machine with the checkpoint:", f"  {command}"]
        print("\n".join(map(printable, lines)))
    return outcome


def _location_flags(run: EngineRun) -> Iterator[str]:
    """Yield the flags for what `--recorded` takes from its user alone, and never from the files."""
    if run.checkpoint is None:
        return
    source = run.checkpoint.source
    values = {"hf-config-path": source.config_path, "tokenizer": source.tokenizer}
    if source.trust_remote_code:
        yield "--trust-remote-code"
        values |= {"revision": source.revision, "code-revision": source.code_revision}
    yield from (f"--{name}={value}" for name, value in values.items() if value is not None)


def _judge_a_recording(args: argparse.Namespace) -> Outcome:
    stored = open_recording(args.recorded)
    from vllm_toy.verification.forecast import Forecast
    from vllm_toy.verification.judge_run import located

    location = _location(args.model, args.engine_flags)
    runs = [located(recorded, location) for recorded in stored.runs]
    forecast = Forecast(args.reference_device, _tell)
    for run, _ in runs:
        if run.checkpoint is not None and run.answers and run.why_no_reference is None:
            sizes = tuple(
                RequestSize(len(x.prompt), len(x.generated), x.depth) for x in run.answers
            )
            planned = PlannedRun(run.checkpoint.source, run.checkpoint.formats, sizes, True)
            forecast.announce(planned, folder=None)
    with scratch_folder() as scratch, steps() as progress:
        found = judge_engines(runs, _judge(args, progress), args.save or scratch).found
        if args.save is None:
            found = _with_cases_in(functools.cache(_new_folder), found)
    flags = runs[0].run.flags
    how = f", and {shlex.join(flags)}" if flags else ""
    note = f"It was recorded with vLLM {stored.versions.get('vllm', 'of no known version')}{how}."
    found = replace(found, notes=(*found.notes, note))
    more = {"versions": stored.versions, "engine_flags": flags, "judged_with": installed_versions()}
    return present(VerifyView(found, outcome_of(found, args)), args, **more)


def _job(args: argparse.Namespace, prompts: Sequence[Prompt]) -> EngineJob:
    images = tuple(Media.from_image(read_picture(path)).url for path in args.image)
    flags = tuple(args.engine_flags)
    return EngineJob(
        args.model,
        flags,
        tuple(prompts),
        images,
        args.context,
        quick=args.quick,
        why_no_reference=_why_no_reference(args),
        timeout=args.timeout,
    )


def _why_no_reference(args: argparse.Namespace) -> str | None:
    return "--no-reference leaves it out" if args.no_reference else None


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="vllm-toy-verify-"))


def _new_logs() -> Path:
    logs = _new_folder()
    _tell(f"vLLM's logs go to {logs}")
    return logs


def _launcher(args: argparse.Namespace, logs: Path, folder: Path, progress: Progress) -> Launcher:
    def approve(planned: PlannedRun, run_folder: Path) -> None:
        from vllm_toy.verification.forecast import Forecast

        forecast = Forecast(args.reference_device or "cpu", _tell, args.record is None)
        forecast.announce(planned, run_folder)

    return launcher(logs, folder, progress, approve)


def _judge(args: argparse.Namespace, progress: Progress) -> Judge:
    def judge(recorded: RecordedRun, save: Path | None) -> Report:
        from vllm_toy.verification.judge_run import judge_run

        try:
            return judge_run(recorded, save, args.reference_device, progress)
        except ToyError:
            raise
        except Exception as error:  # So that an error on one engine costs no other's findings.
            raise own_error(error) from error

    return judge


def _with_cases_in(folder: Callable[[], Path], found: Report) -> Report:
    parts = [replace(x, case=x.case and str(shutil.move(x.case, folder()))) for x in found.parts]
    return replace(found, parts=tuple(parts))


def _own_flags(args: argparse.Namespace) -> Iterator[str]:
    for name in ("prompt", "prompts", "image"):
        yield from (f"--{name}={value}" for value in getattr(args, name))
    if args.context is not None:
        yield f"--context={args.context}"
    if args.quick:
        yield "--quick"
    if args.no_reference:
        yield "--no-reference"


def _at_a_server(args: argparse.Namespace, prompts: Sequence[Prompt]) -> Verified:
    from vllm_toy.verification.remote import ServerJob, verify_server

    flags = _server_flags(args.engine_flags)
    job = ServerJob(
        args.url,
        args.model,
        flags,
        prompts,
        args.prompt_logprobs,
        args.timeout,
        args.reference_device,
        args.stress,
        args.quick,
        why_no_reference=_why_no_reference(args),
    )
    with steps() as progress:
        return Verified(verify_server(job, progress))


def _server_flags(flags: Sequence[str]) -> "ServerFlags":
    """Read those of vLLM's flags that say how the server was started."""
    from vllm_toy.verification.remote import DTYPES, ServerFlags

    parser = _FlagParser()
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
        parser.add_argument("--mm-processor-kwargs", type=json_object),
        parser.add_argument("--media-io-kwargs", type=objects_by_modality),
        parser.add_argument("--limit-mm-per-prompt", type=counts_by_modality),
        parser.add_argument("--tokenizer-mode", default="auto"),
        parser.add_argument("--allowed-local-media-path", default=""),
        *add_chat_flags(parser),
    ]
    why = "has no effect on a running server. With --url, these say how it was started"
    args = parser.only(known, flags, why)
    text = replace(
        chat_options_in(args),
        tokenizer_mode=args.tokenizer_mode,
        allowed_local_media_path=args.allowed_local_media_path,
    )
    return ServerFlags(**{k: x for k, x in vars(args).items() if not hasattr(text, k)}, text=text)


def objects_by_modality(text: str) -> dict[str, dict[str, object]]:
    return _by_modality(text, dict)


def counts_by_modality(text: str) -> dict[str, int]:
    """vLLM also takes an object with a `count` for each."""
    given = _by_modality(text, int | dict)
    counts = {k: x.get("count") if isinstance(x, dict) else x for k, x in given.items()}
    return {modality: count for modality, count in counts.items() if isinstance(count, int)}


def _by_modality(text: str, kind: Any) -> dict[str, Any]:
    given = json_object(text)
    if not all(isinstance(value, kind) for value in given.values()):
        raise ValueError(text)
    return given


def _location(model: str, flags: Sequence[str]) -> "Location":
    """Read those of vLLM's flags that say where the checkpoint is."""
    from vllm_toy.verification.judge_run import Location

    parser = _FlagParser()
    known = [
        parser.add_argument("--revision"),
        parser.add_argument("--trust-remote-code", action="store_true"),
        parser.add_argument("--code-revision"),
        parser.add_argument("--download-dir"),
        parser.add_argument("--hf-config-path", dest="config_path"),
        parser.add_argument("--tokenizer"),
    ]
    why = "does not go with --recorded, which starts no engine. These say where the checkpoint is"
    return Location(model, **vars(parser.only(known, flags, why)))


class _FlagParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def only(
        self, known: Sequence[argparse.Action], flags: Sequence[str], why: str
    ) -> argparse.Namespace:
        """Parse the flags. `why` stands between an unknown one and the list of the known."""
        args, others = self.parse_known_args(flags)
        if others:
            names = ", ".join(action.option_strings[0] for action in known)
            raise InputError(f"{others[0].partition('=')[0]} {why}: {names}")
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
