"""`vllm-toy inspect`: judges the attention of a transformers model on one prompt."""

import argparse
import tempfile

from vllm_toy.cli.output import present
from vllm_toy.cli.report import view_of
from vllm_toy.cli.request_files import open_picture
from vllm_toy.errors import UnsupportedError
from vllm_toy.report.terminal import say
from vllm_toy.trace.reader import load_trace
from vllm_toy.trace.writer import prepare_directory
from vllm_toy.workbench import loading
from vllm_toy.workbench.saving import write_trace
from vllm_toy.workbench.toy_model import ToyModel


def run(args: argparse.Namespace) -> int:
    images = [open_picture(path) for path in args.image]
    if args.save is not None:
        prepare_directory(args.save)
    model, processor = loading.load(
        args.model, args.dtype, args.device, args.attn_implementation, args.trust_remote_code
    )
    inputs = loading.prepare(model, processor, args.prompt, images)
    try:
        # Hooks give the graph's findings, for more models and without the wait for an export.
        evaluation = ToyModel(model, inputs, mode="hooks", keep=()).evaluation()
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        raise UnsupportedError(
            f"{type(model).__name__} does not run on these inputs: {error}"
        ) from None
    folder = args.save or tempfile.mkdtemp(prefix="vllm-toy-inspect-")
    run_folder = write_trace(folder, args.model, model, inputs, evaluation)
    ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
    tokens = [processor.decode([token]) for token in ids]
    outcome = present(view_of(load_trace(run_folder), args, tokens), args, trace_path=folder)
    if not args.json:
        say(f"The trace is in {folder}")
    return outcome.exit_code
