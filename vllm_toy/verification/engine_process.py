"""An engine's process. Its standard input is a socket, for the job and for the messages back."""

import argparse
import copy
import dataclasses
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from vllm_toy.errors import InputError, ToyError
from vllm_toy.reference.media_files import MODALITIES, Media
from vllm_toy.reference.source import Formats, NoReference, own_error
from vllm_toy.reference.text import TextOptions
from vllm_toy.trace.engine_runs import EngineRun, from_line
from vllm_toy.trace.schema import to_line
from vllm_toy.verification import scratch
from vllm_toy.verification.chat_flags import add_chat_flags, chat_options_in
from vllm_toy.verification.launching import EngineJob, EngineMessage, PlannedRun, ProgressStep
from vllm_toy.verification.stored import codes_of
from vllm_toy.verification.switches import switches_on, without_secrets

Send = Callable[[EngineMessage], None]


def main() -> None:
    command = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    job = from_line(command.makefile("rb").readline(), EngineJob)
    approved = threading.Event()
    threading.Thread(target=_follow_the_command, args=(command, approved), daemon=True).start()

    def send(message: EngineMessage) -> None:
        command.sendall(to_line(message))
        if message.planned is not None:
            approved.wait()

    try:
        send(EngineMessage(result=_run(job, send)))
    except ToyError as error:
        send(EngineMessage(refusal=str(error)))
    except BaseException as error:  # vLLM and the plugin also stop by `sys.exit`.
        traceback.print_exc()
        send(EngineMessage(error=f"{type(error).__name__}: {error}"))


def _run(job: EngineJob, send: Send) -> EngineRun:
    from vllm import LLM
    from vllm.platforms import current_platform

    from vllm_toy.integration.checkpoint import (
        can_compare_with_itself,
        checkpoint_without_model,
        source_of,
    )
    from vllm_toy.integration.frontends import DataParallelFrontend, OfflineFrontend
    from vllm_toy.integration.rendering import with_engine_options
    from vllm_toy.reference.checkpoint import Checkpoint
    from vllm_toy.verification.asking import EngineAsker, require_the_plugin
    from vllm_toy.verification.exchange import Limits, Watchdog
    from vllm_toy.verification.workload.plan import Workload, build_workload

    require_the_plugin()
    engine_args, chat_options = _engine_arguments(job)
    images = [Media.from_url(url).open_image() for url in job.images]
    model_config = _model_config(engine_args)
    device = current_platform.device_type
    dtype = str(model_config.dtype).removeprefix("torch.")
    unanswered = EngineRun(job.model, device, dtype, without_secrets(job.flags))
    limits = Limits(
        model_config.max_model_len,
        max_num_batched_tokens=engine_args.max_num_batched_tokens,
        text=with_engine_options(chat_options, model_config),
        max_media=dict.fromkeys(MODALITIES, sys.maxsize),
    )

    def plan(checkpoint: Checkpoint) -> Workload:
        return build_workload(checkpoint, limits, job.prompts, images, True, job.context, job.quick)

    why = job.why_no_reference
    # An engine can take minutes to start, so whatever can be refused is refused before.
    try:
        if why is not None:
            raise NoReference(why)
        checkpoint = Checkpoint(source_of(model_config, engine_args.download_dir))
        workload = plan(checkpoint)
    except NoReference as error:
        why = str(error)
        load_format = engine_args.load_format
        if not can_compare_with_itself(model_config, load_format, engine_args.scheduler_cls):
            return dataclasses.replace(unanswered, why_no_reference=why)
        try:
            plan(checkpoint_without_model(model_config, engine_args.download_dir))
        except NoReference as error:
            return dataclasses.replace(unanswered, why_no_reference=str(error))
    # Dummy weights are never judged, so none need be downloaded.
    if why is None and engine_args.load_format != "dummy":
        is_eager = _seems_eager(engine_args, device)
        planned = PlannedRun(checkpoint.source, Formats(dtype), workload.sizes, is_eager)
        send(EngineMessage(planned=planned))

    frontend = (
        DataParallelFrontend(engine_args, chat_options)
        if engine_args.data_parallel_size > 1
        else OfflineFrontend(LLM(**_keywords(engine_args)), chat_options)
    )
    send(EngineMessage(unanswered=unanswered))
    asker = EngineAsker(
        frontend,
        Watchdog(job.timeout, announce=lambda wait: send(EngineMessage(wait=wait))),
        progress=lambda title, done, total: send(
            EngineMessage(step=ProgressStep(title, done, total))
        ),
        check_parts=job.check_parts,
        why_no_reference=why,
    )
    try:
        run = asker.ask(Path(job.folder), job.prompts, images, True, job.context, job.quick)
    except ToyError:
        raise
    except Exception as error:  # The frontend has turned vLLM's errors into ours.
        traceback.print_exc()
        raise own_error(error) from error
    switches = codes_of(switches_on(frontend.config, device))
    return dataclasses.replace(run, flags=unanswered.flags, switches=switches)


def _seems_eager(engine_args: Any, device: str) -> bool:
    """Guess from the flags, for the estimate. Only the host does not compile by default."""
    mode = engine_args.compilation_config.mode
    return bool(engine_args.enforce_eager) or (device == "cpu" if mode is None else not mode)


def _engine_arguments(job: EngineJob) -> tuple[Any, TextOptions]:
    from vllm import AsyncEngineArgs, EngineArgs
    from vllm.plugins import load_general_plugins
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"in vLLM's engine flags: {message}")

    load_general_plugins()  # They may add flags, as ours does.
    parser: argparse.ArgumentParser = EngineArgs.add_cli_args(Parser())
    add_chat_flags(parser)
    args = parser.parse_args([f"--model={job.model}", "--toy-capture", *job.flags])
    if args.model != job.model:
        raise InputError("--model names another model than MODEL; leave it out")
    is_data_parallel = args.data_parallel_size > 1
    return (AsyncEngineArgs if is_data_parallel else EngineArgs).from_cli_args(
        args
    ), chat_options_in(args)


def _model_config(engine_args: Any) -> Any:
    try:
        return copy.copy(engine_args).create_model_config()
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):  # Which is no advice for a command line.
            raise
        raise InputError(
            f"{engine_args.model} runs code of its own; read it, and allow it with "
            "--trust-remote-code"
        ) from None


def _keywords(engine_args: Any) -> dict[str, object]:
    """Keep what `LLM` takes. The plugin leaves a mark on arguments from a command line."""
    fields = {field.name for field in dataclasses.fields(engine_args)}
    return {name: value for name, value in vars(engine_args).items() if name in fields}


def _follow_the_command(command: socket.socket, approved: threading.Event) -> None:
    """Take the approval, and end this process and its workers when the command is gone."""
    try:
        while command.recv(1):
            approved.set()
    finally:
        scratch.clear_abandoned()
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
