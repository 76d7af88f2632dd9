"""An engine's process: `python -m vllm_toy.verify.engine_process JOB MESSAGES`."""

import argparse
import copy
import dataclasses
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from PIL import Image

from vllm_toy.errors import InputError, ToyError
from vllm_toy.trace.schema import to_line
from vllm_toy.verify.job import EngineResult, Job, Message, Step, from_line

Send = Callable[[Message], None]


def _end_with_the_command() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the command is gone.
    os.killpg(0, signal.SIGKILL)


def _engine_arguments(job: Job) -> Any:
    from vllm import EngineArgs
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
    return EngineArgs.from_cli_args(args)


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


def _run(job: Job, send: Send) -> EngineResult:
    from vllm import LLM
    from vllm.platforms import current_platform

    from vllm_toy.integration.checkpoint_facts import source_of
    from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference
    from vllm_toy.verify.api import verify
    from vllm_toy.verify.conclusion import nothing_checked
    from vllm_toy.verify.engine_facts import why_no_parts
    from vllm_toy.verify.limits import Limits
    from vllm_toy.verify.switches import switches_on
    from vllm_toy.verify.workload import build_workload

    engine_args = _engine_arguments(job)
    images = [Image.open(path).convert("RGB") for path in job.images]
    model_config = _model_config(engine_args)
    try:
        # An engine can take minutes to start, so whatever can be refused is refused before.
        limits = Limits(model_config.max_model_len, max_images=2)
        checkpoint = Checkpoint(source_of(model_config, engine_args.download_dir))
        build_workload(checkpoint, limits, job.prompts, images, also_built_in=True)
    except NoReference as error:
        dtype = str(model_config.dtype).removeprefix("torch.")
        return EngineResult(
            nothing_checked(job.model, current_platform.device_type, dtype, str(error))
        )

    llm = LLM(**_keywords(engine_args))
    found = verify(
        llm,
        job.prompts,
        images=images,
        also_built_in=True,
        save=job.save,
        progress=lambda title, done, total: send(Message(step=Step(title, done, total))),
        check_parts=job.check_parts,
    )
    config = llm.llm_engine.vllm_config
    switches = switches_on(config, current_platform.device_type)
    return EngineResult(found, switches, why_no_parts(config))


def _keywords(engine_args: Any) -> dict[str, object]:
    """The plugin leaves a mark on arguments from a command line, which `LLM` would refuse."""
    fields = {field.name for field in dataclasses.fields(engine_args)}
    return {name: value for name, value in vars(engine_args).items() if name in fields}


def main(job_file: Path, message_file: Path) -> None:
    threading.Thread(target=_end_with_the_command, daemon=True).start()

    def send(message: Message) -> None:
        with message_file.open("ab") as messages:
            messages.write(to_line(message))

    try:
        send(Message(result=_run(from_line(job_file.read_bytes(), Job), send)))
    except ToyError as error:
        send(Message(refusal=str(error)))
    except BaseException as error:  # vLLM and the plugin also stop by `sys.exit`.
        traceback.print_exc()
        send(Message(error=f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
