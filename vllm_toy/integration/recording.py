"""The sink of the module taps for `verify`: records what each layer and part gets and returns."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.patching import undone_by
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import Requests
from vllm_toy.integration.runners import runner_for
from vllm_toy.integration.taps import EngineLayout, ModuleTap, tap_kernel
from vllm_toy.integration.worker import follow_steps
from vllm_toy.reference import layout
from vllm_toy.trace.recording import RecordingIndex, RecordingWriter, Span


class ModuleRecorder:
    """Records an eager model's calls until `stop`, which leaves the worker as it was."""

    def __init__(self, worker: Worker, folder: Path) -> None:
        self._requests = Requests(parity=False)
        runner = runner_for(worker.model_runner, self._requests)
        if runner is None:
            raise UnsupportedError(f"{type(worker.model_runner).__name__} is not a known runner")
        self._runner = runner
        model = worker.get_model()
        self._layout = engine = EngineLayout(model, worker.vllm_config)
        self._skipping = engine.layers_that_skip_tokens()
        self._has_skipped = False  # From the first such layer to the end of the step.
        self._turns: Counter[tuple[object, ...]] = Counter()
        lengths = {stack: len(engine.layers(stack)) for stack in engine.stacks}
        norms = {path for path, module in model.named_modules() if layout.is_norm(module)}
        world_size = worker.vllm_config.parallel_config.world_size
        index = RecordingIndex(
            worker.rank, engine.decoder, lengths, norms, world_size, self._skipping
        )
        try:
            self._writer = RecordingWriter(folder, index)
        except OSError as error:
            raise UnsupportedError(_describe_error(error)) from None
        self._error: str | None = None
        self._spans: list[Span] = []
        encoders = [stack for stack in engine.stacks if stack not in engine.decoders]
        self._encoder_layers = {path for stack in encoders for path in engine.layers(stack)}
        self._real_rows: Tensor | None = None

        with contextlib.ExitStack() as undo:
            with undone_by(undo):
                runner.follow_calls(self._guard)
                begin = self._guard(self._begin_step)
                end = self._guard(self._end_step)
                # Rows of a step that broke off belong to no answer, so nothing reads them.
                follow_steps(worker, contextlib.nullcontext, begin, end, abandon=lambda: None)
            for tap in engine.all_taps():
                # Some models, such as Pixtral, call `forward` themselves.
                add_hooks = tap.connect(self, self._guard, ["forward", *tap.platform_methods()])
                add_hooks(undo)
                if tap.role == "part":
                    write = functools.partial(self._write, tap.path)
                    tap_kernel(tap.module, write, self._guard, undo)
            self._undo = undo.pop_all()

    def stop(self) -> str | None:
        """Remove the hooks. Return why the recording is incomplete, if it is."""
        self._undo.close()
        return self._error

    def _guard(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """Make the first error in a hook end the recording, and not the engine."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            if self._error is not None:
                return
            try:
                hook(*args, **kwargs)
            except Exception as error:
                self._error = _describe_error(error)

        return guarded

    def _begin_step(self, scheduler_output: Any) -> None:
        self._end_step()
        self._requests.update(scheduler_output)
        self._runner.begin_step(scheduler_output)

    def _end_step(self) -> None:
        self._runner.end_step()
        self._writer.end_step()
        self._turns.clear()
        self._has_skipped = False

    def on_input(self, tap: ModuleTap, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_skipped |= tap.path in self._skipping
        inputs = tap.inputs(args, kwargs)
        if inputs and tap.path in self._encoder_layers:
            self._real_rows = _mask_of_rows(inputs["input"], (*args, *kwargs.values()))
        for slot, x in inputs.items():
            self._write(tap.path, slot, x)

    def on_output(self, tap: ModuleTap, kwargs: dict[str, Any], result: Any) -> None:
        for slot, x in tap.outputs(kwargs, result).items():
            self._write(tap.path, slot, x)

    def _write(self, path: str, slot: str, x: Tensor) -> None:
        rows = x.detach().to("cpu").reshape(-1, x.shape[-1])
        if self._layout.has_token_rows(path):
            self._write_token_rows(path, slot, rows)
        else:
            self._write_encoder_rows(path, slot, rows)

    def _write_encoder_rows(self, path: str, slot: str, rows: Tensor) -> None:
        """Write rows that have no position. `verify` gives a request with media its step alone."""
        segments = self._requests.segments
        if self._real_rows is not None and len(self._real_rows) == len(rows):
            rows = rows[self._real_rows]
        if len(segments) == 1:
            self._append([Span(next(iter(segments)), 0, 0)], path, slot, rows)

    def _write_token_rows(self, path: str, slot: str, rows: Tensor) -> None:
        """Write each request's rows of the call under way, without the runner's padding."""
        segments = self._requests.segments
        if self._has_skipped and any(segment.length > 1 for segment in segments.values()):
            return  # Only in a step of single tokens are its rows where the runner put them.
        spans = []
        pieces = []
        for request_id, segment in segments.items():
            placement = self._runner.placement(segment)
            if placement is not None and placement.offset + segment.length <= len(rows):
                spans.append(Span(request_id, segment.start, segment.length))
                pieces.append(rows[placement.offset : placement.offset + segment.length])
        if spans:
            key = (path, slot, *spans)
            self._append(spans, path, layout.in_turn(slot, self._turns[key]), torch.cat(pieces))
            self._turns[key] += 1

    def _append(self, spans: list[Span], path: str, slot: str, rows: Tensor) -> None:
        if spans != self._spans:
            self._spans = spans
            self._writer.begin_call(spans)
        self._writer.write(path, slot, rows)


def _mask_of_rows(hidden: Tensor, arguments: Iterable[object]) -> Tensor | None:
    """The mask of real rows, `[rows]`, if the layer's arguments hold one.

    An encoder that pads its inputs, as our towers do on an HPU, gives one to its layers.
    """
    for argument in arguments:
        x = getattr(argument, "is_real", argument)  # Windows carry theirs.
        if isinstance(x, Tensor) and x.dtype == torch.bool and x.numel() == hidden.shape[-2]:
            return x.flatten().cpu()
    return None


def _describe_error(error: Exception) -> str:
    """Why a recording failed, in words for the user."""
    if isinstance(error, OSError):
        return f"TMPDIR cannot hold the recording: {error.strerror or error}"
    return f"an error in vllm_toy, {type(error).__name__}: {error}"
