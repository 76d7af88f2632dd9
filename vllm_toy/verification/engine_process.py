"""An engine's process. Its standard input is a socket, for the job and for the messages back."""

import argparse
import base64
import copy
import dataclasses
import io
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from PIL import Image

from vllm_toy.errors import InputError, ToyError
from vllm_toy.reference.source import own_error
from vllm_toy.trace.schema import to_line
from vllm_toy.verification import scratch
from vllm_toy.verification.launching import (
    EngineJob,
    EngineMessage,
    EngineResult,
    ProgressStep,
    from_line,
)

Send = Callable[[EngineMessage], None]


def main() -> None:
    command = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    job = from_line(command.makefile("rb").readline(), EngineJob)
    threading.Thread(target=_end_with_the_command, args=(command,), daemon=True).start()

    def send(message: EngineMessage) -> None:
        command.sendall(to_line(message))

    try:
        send(EngineMessage(result=_run(job, send)))
    except ToyError as error:
        send(EngineMessage(refusal=str(error)))
    except BaseException as error:  # vLLM and the plugin also stop by `sys.exit`.
        traceback.print_exc()
        send(EngineMessage(error=f"{type(error).__name__}: {error}"))


def _run(job: EngineJob, send: Send) -> EngineResult:
    from vllm import LLM
    from vllm.platforms import current_platform

    from vllm_toy.integration.checkpoint import source_of
    from vllm_toy.integration.frontends import DataParallelFrontend, OfflineFrontend
    from vllm_toy.integration.graphs import calls_every_module
    from vllm_toy.reference.checkpoint import Checkpoint
    from vllm_toy.reference.source import NoReference
    from vllm_toy.results.report import nothing_answered, nothing_checked
    from vllm_toy.verification.api import EngineVerifier
    from vllm_toy.verification.collector import why_no_recording
    from vllm_toy.verification.exchange import Limits, Watchdog
    from vllm_toy.verification.switches import switches_on
    from vllm_toy.verification.workload import build_workload

    engine_args = _engine_arguments(job)
    images = [Image.open(io.BytesIO(base64.b64decode(png))) for png in job.images]
    model_config = _model_config(engine_args)
    device = current_platform.device_type
    title = (job.model, device, str(model_config.dtype).removeprefix("torch."))
    try:
        # An engine can take minutes to start, so whatever can be refused is refused before.
        limits = Limits(model_config.max_model_len, max_images=2)
        checkpoint = Checkpoint(source_of(model_config, engine_args.download_dir))
        build_workload(checkpoint, limits, job.prompts, images, also_built_in=True)
    except NoReference as error:
        return EngineResult(nothing_checked(*title, str(error)))

    frontend = (
        DataParallelFrontend(engine_args)
        if engine_args.data_parallel_size > 1
        else OfflineFrontend(LLM(**_keywords(engine_args)))
    )
    send(EngineMessage(unanswered=nothing_answered(*title)))
    verifier = EngineVerifier(
        frontend,
        Watchdog(job.timeout, announce=lambda wait: send(EngineMessage(wait=wait))),
        save=None if job.save is None else Path(job.save),
        progress=lambda title, done, total: send(
            EngineMessage(step=ProgressStep(title, done, total))
        ),
        check_parts=job.check_parts,
    )
    try:
        found = verifier.run(job.prompts, images, also_built_in=True)
    except ToyError:
        raise
    except Exception as error:  # The frontend has turned vLLM's errors into ours.
        traceback.print_exc()
        raise own_error(error) from error
    switches = switches_on(frontend.config, device)
    is_lost = verifier.replies.is_engine_lost
    is_eager = calls_every_module(frontend.config)
    why_no_parts = why_no_recording(frontend.config) if is_eager else "it is compiled"
    return EngineResult(found, switches, why_no_parts, is_lost)


def _engine_arguments(job: EngineJob) -> Any:
    from vllm import AsyncEngineArgs, EngineArgs
    from vllm.plugins import load_general_plugins
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"in vLLM's engine flags: {message}")

    load_general_plugins()  # They may add flags, as ours does.
    parser: argparse.ArgumentParser = EngineArgs.add_cli_args(Parser())
    args = parser.parse_args([f"--model={job.model}", *job.flags])
    if args.model != job.model:
        raise InputError("--model names another model than MODEL; leave it out")
    is_data_parallel = args.data_parallel_size > 1
    return (AsyncEngineArgs if is_data_parallel else EngineArgs).from_cli_args(args)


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


def _end_with_the_command(command: socket.socket) -> None:
    try:
        command.recv(1)  # Nothing more is ever written, so this returns when the command is gone.
    finally:
        scratch.clear_own()
        scratch.clear_abandoned()
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
