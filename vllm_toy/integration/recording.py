"""Puts what each layer and part of an eager model gets and returns on a tape, for `verify`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.patching import undone_by
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import Requests
from vllm_toy.integration.runners import runner_for
from vllm_toy.integration.taps import (
    Slots,
    around_calls,
    layers_that_skip_tokens,
    outer_parts,
    platform_methods,
    stacks_in,
    tap_kernel,
)
from vllm_toy.integration.worker import follow_steps
from vllm_toy.reference import layout
from vllm_toy.trace.recording import RecordingIndex, RecordingWriter, Span


def _mask_of_rows(hidden: Tensor, arguments: Iterable[object]) -> Tensor | None:
    """A tower that pads its images, as ours does on an HPU, tells its layers the real rows."""
    for argument in arguments:
        x = getattr(argument, "is_real", argument)  # Windows carry theirs.
        if isinstance(x, Tensor) and x.dtype == torch.bool and x.numel() == hidden.shape[-2]:
            return x.flatten().cpu()
    return None


def _worded(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"TMPDIR cannot hold the recording: {error.strerror or error}"
    return f"an error in vllm_toy, {type(error).__name__}: {error}"


class ModuleRecorder:
    """It lasts until `stop`, which leaves the worker as it was."""

    def __init__(self, worker: Worker, folder: Path) -> None:
        self._requests = Requests(parity=False)
        runner = runner_for(worker.model_runner, self._requests)
        if runner is None:
            raise UnsupportedError(f"{type(worker.model_runner).__name__} is not a known runner")
        self._runner = runner
        model = worker.get_model()
        stacks, decoder = stacks_in(model, worker.vllm_config)
        decoders = layout.stacks_like(stacks, decoder)
        layers = layout.layers_of(stacks[decoder], decoder)
        self._skipping = layers_that_skip_tokens(layers, worker.vllm_config)
        self._has_skipped = False  # From the first such layer to the end of the step.
        self._turns: Counter[tuple[object, ...]] = Counter()
        lengths = {path: len(layout.layers_of(stack, path)) for path, stack in stacks.items()}
        norms = {path for path, module in model.named_modules() if layout.is_norm(module)}
        world_size = worker.vllm_config.parallel_config.world_size
        index = RecordingIndex(worker.rank, decoder, lengths, norms, world_size, self._skipping)
        try:
            self._tape = RecordingWriter(folder, index)
        except OSError as error:
            raise UnsupportedError(_worded(error)) from None
        self._decoder_prefix = f"{layout.common_parent(decoders)}."
        self._error: str | None = None
        self._spans: list[Span] = []
        towers = [layout.layers_of(x, path) for path, x in stacks.items() if path not in decoders]
        self._tower_layers = {path for layers in towers for path in layers}
        self._real_patches: Tensor | None = None

        with contextlib.ExitStack() as undo:
            with undone_by(undo):
                runner.follow_calls(self._guard)
                begin = self._guard(self._begin_step)
                end = self._guard(self._end_step)
                # Rows of a step that broke off belong to no answer, so nothing reads them.
                follow_steps(worker, contextlib.nullcontext, begin, end, abandon=lambda: None)
            for stack_path, stack in stacks.items():
                for path, layer in layout.layers_of(stack, stack_path).items():
                    self._tap(path, layer, undo, is_layer=True)
                    for part_path, part in layout.parts_of(layer, path).items():
                        self._tap(part_path, part, undo)
                        write = functools.partial(self._write, part_path)
                        tap_kernel(part, write, self._guard, undo)
            for path, module in outer_parts(model).items():
                self._tap(path, module, undo)
            self._undo = undo.pop_all()

    def stop(self) -> str | None:
        """Return why the tape is incomplete, if it is."""
        self._undo.close()
        return self._error

    def _guard(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """An error in a hook would end the engine."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            if self._error is not None:
                return
            try:
                hook(*args, **kwargs)
            except Exception as error:
                self._error = _worded(error)

        return guarded

    def _begin_step(self, scheduler_output: Any) -> None:
        self._end_step()
        self._requests.update(scheduler_output)
        self._runner.begin_step(scheduler_output)

    def _end_step(self) -> None:
        self._runner.end_step()
        self._tape.end_step()
        self._turns.clear()
        self._has_skipped = False

    def _tap(
        self, path: str, module: nn.Module, undo: contextlib.ExitStack, is_layer: bool = False
    ) -> None:
        slots = Slots(module, is_layer)
        before = self._guard(functools.partial(self._on_input, path, slots))
        after = self._guard(functools.partial(self._on_output, path, slots))
        # Some models, such as Pixtral, call `forward` themselves.
        around_calls(module, before, after, undo, ["forward", *platform_methods(module)])

    def _on_input(self, path: str, slots: Slots, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._has_skipped |= path in self._skipping
        inputs = slots.inputs(args, kwargs)
        if inputs and path in self._tower_layers:
            self._real_patches = _mask_of_rows(inputs["input"], (*args, *kwargs.values()))
        for slot, x in inputs.items():
            self._write(path, slot, x)

    def _on_output(
        self, path: str, slots: Slots, module: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> None:
        for slot, x in slots.outputs(kwargs, result).items():
            self._write(path, slot, x)

    def _write(self, path: str, slot: str, x: Tensor) -> None:
        rows = x.detach().to("cpu").reshape(-1, x.shape[-1])
        segments = self._requests.segments
        if not path.startswith(self._decoder_prefix):
            # A tower's rows belong to no position, so a request with images has its step alone.
            is_real = self._real_patches
            if is_real is not None and len(is_real) == len(rows):
                rows = rows[is_real]
            if len(segments) == 1:
                self._append([Span(next(iter(segments)), 0, 0)], path, slot, rows)
            return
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
            self._tape.begin_call(spans)
        self._tape.write(path, slot, rows)
