"""The reference: transformers' model in float32, with one layer in memory at a time.

Many forward passes advance together. Each is a greenlet that waits before a layer until that
layer's weights are loaded, so every layer is read only once.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Protocol

import greenlet
import torch
import transformers
from torch import Tensor, nn

from vllm_toy.reference import attention, layout, routing
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.device import device_named
from vllm_toy.reference.layout import LOGITS, PartId, Point
from vllm_toy.reference.module_map import ModuleMap
from vllm_toy.reference.noise import ANGLE_ROUNDING, Roundings
from vllm_toy.reference.run import CURRENT, Finished, Run, current_run
from vllm_toy.reference.source import Formats, NoReference, attributed, first_line
from vllm_toy.reference.weights import Weights

Forward = Callable[..., object]
Progress = Callable[[int, int], None]  # Gets the layers that are done, and all layers.


class Task(Protocol):
    """What a model is run for. It says what the model's output is."""

    part: PartId  # The name under which everything after the final norm is judged.

    def head(self, model: transformers.PreTrainedModel) -> nn.Module | None:
        """Return the module that makes the output from the last hidden state."""

    def output(
        self, model: transformers.PreTrainedModel, inputs: Mapping[str, Tensor], positions: Tensor
    ) -> Tensor:
        """Run the model, and return `[1, len(positions), width]`."""


class Generate:
    """The task of a causal language model, whose output is the logits."""

    part = LOGITS

    def head(self, model: transformers.PreTrainedModel) -> nn.Module | None:
        return model.get_output_embeddings()

    def output(
        self, model: transformers.PreTrainedModel, inputs: Mapping[str, Tensor], positions: Tensor
    ) -> Tensor:
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            return model(**inputs, use_cache=False, logits_to_keep=positions).logits
        return model(**inputs, use_cache=False).logits[:, positions]


GENERATE = Generate()


def _without_memory(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)


def _build(checkpoint: Checkpoint) -> transformers.PreTrainedModel:
    """Build the model without weights, but with its buffers, such as RoPE's frequencies."""
    register = nn.modules.module.register_module_parameter_registration_hook
    with register(_without_memory):  # type: ignore[arg-type]
        model = checkpoint.new_model(
            dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    if attention.fits(model):
        attention.register()
        model.set_attn_implementation(attention.NAME)
    return model.eval()


def first_tensor(values: Iterable[object]) -> Tensor | None:
    floats = (x for x in values if isinstance(x, Tensor) and x.is_floating_point())
    return next(floats, None)


def as_sequence(result: object) -> Sequence[object]:
    return result if isinstance(result, tuple | list) else [result]


def _visit(point: Point, values: Iterable[object]) -> None:
    run = current_run()
    with torch._C.DisableTorchFunction():  # Much quicker than noise of size zero.
        x = first_tensor(values)
        # A module that reads only ids, such as an embedding, still gets its turn at its output.
        if x is not None:
            run.observer.visit(point, x)


class ReferenceModel:
    def __init__(
        self, checkpoint: Checkpoint, formats: Formats, task: Task = GENERATE, device: str = "cpu"
    ) -> None:
        self.device = device_named(device)
        self.task = task
        self.output_point = Point(task.part.name, True)
        self.checkpoint = checkpoint
        self.formats = formats
        self.roundings = Roundings.of(formats)
        checkpoint.weight_names()  # Unreadable files are reported before anything is built.
        try:
            # The caller's random numbers stay as they were.
            with torch.random.fork_rng(devices=[]):
                self.model = _build(checkpoint)
        except Exception as error:  # Remote code and validators raise anything.
            raise NoReference(f"transformers cannot build it: {first_line(error)}") from None

        if formats.kv_cache and not attention.fits(self.model):
            raise NoReference(
                "we cannot put a float8 cache into transformers' model of this family"
            )

        self.modules = ModuleMap.of(self.model, task.head(self.model), task.part)
        self.weights = Weights(
            self.model, checkpoint, self.modules.layers, getattr(torch, formats.dtype)
        )
        self._tuple_lengths: dict[str, int] = {}  # Of a stack's results; 0 for a bare tensor.
        # Layers that were seen to leave something for later ones, such as shared keys and values.
        self.feeding: set[str] = set()
        self._take_over_modules()

    def peak_weight_bytes(self) -> int:
        """Return the most memory that weights take at once, on the reference's device."""
        return self.weights.peak_bytes()

    def active_parameters(self) -> int:
        """Count the parameters that one token is multiplied with in the decoder's layers."""
        per_token = routing.experts_per_token(self.model)
        total = 0
        for stack in self.modules.decoders:
            for module in self.modules.stacks[stack].modules():
                is_routed = layout.indexes_experts(module)
                for weight in module.parameters(recurse=False):
                    total += weight[:per_token].numel() if is_routed else weight.numel()
        return total

    def _take_over_modules(self) -> None:
        def take_over(module: nn.Module, forward: Forward, *args: str) -> None:
            module.forward = functools.partial(forward, module.forward, *args)

        for path, layer in self.modules.layers.items():
            take_over(layer, self._run_layer, path)
            router = layout.router_of(layer)
            if router is not None:
                take_over(router, _run_router)
                take_over(layer.get_submodule("experts"), _run_experts)
            for part_path, part in layout.parts_of(layer, path).items():
                take_over(part, _run_part, part_path)
        for path, module in self.modules.outside.items():
            # One with a table of positions may work them out in floating point.
            has_table = any(map(layout.is_embedding, module.modules()))
            take_over(module, _run_part if has_table else _run_like_a_layer, path)
        for module in self.model.modules():
            if "Rotary" in type(module).__name__:
                take_over(module, _run_rotary)

    def _run_layer(self, forward: Forward, path: str, *args: object, **kwargs: object) -> object:
        run = current_run()
        stack = layout.parent_of(path)
        if path not in run.skipped or stack not in self._tuple_lengths:
            greenlet.getcurrent().parent.switch(path)
        if path in run.skipped and stack in self._tuple_lengths:
            return self._skip(path, first_tensor([*args, *kwargs.values()]))
        run.in_decoder = stack in self.modules.decoders
        shared = [x for x in (*args, *kwargs.values()) if isinstance(x, MutableMapping)]
        before = [dict(x) for x in shared]
        result = _run_like_a_layer(forward, path, *args, **kwargs)
        for old, new in zip(before, shared, strict=True):
            if any(old.get(key) is not x for key, x in new.items()):
                self.feeding.add(path)
        self._tuple_lengths[stack] = len(result) if isinstance(result, tuple) else 0
        return result

    def _skip(self, path: str, hidden: Tensor | None) -> object:
        assert hidden is not None
        output = hidden.clone()
        _visit(Point(path, True, current_run().next_turn(path)), [output])
        length = self._tuple_lengths[layout.parent_of(path)]
        return (output, *[None] * (length - 1)) if length else output

    def _forward(self, run: Run) -> None:
        CURRENT.set(run)
        # Observers write into the tensors that they are shown.
        inputs = {name: x.clone() for name, x in run.inputs.items()}
        with contextlib.suppress(Finished):
            _visit(self.output_point, [self.task.output(self.model, inputs, run.scored)])

    def run(self, runs: Sequence[Run], progress: Progress | None = None) -> None:
        """Make these forward passes together. Each layer sees them in the order given."""
        (error,) = self.run_apart([runs], progress)
        if error is not None:
            raise error

    @torch.no_grad()
    def run_apart(
        self, groups: Sequence[Sequence[Run]], progress: Progress | None = None
    ) -> list[Exception | None]:
        """Make the runs together, and return for each group the error that ended it, if any."""
        errors: list[Exception | None] = [None] * len(groups)
        group_of = {run: number for number, group in enumerate(groups) for run in group}
        passes = {run: greenlet.greenlet(functools.partial(self._forward, run)) for run in group_of}
        waiting: dict[Run, str | None] = dict.fromkeys(group_of)

        def fail(run: Run, error: Exception) -> None:
            number = group_of[run]
            errors[number] = attributed(error)
            if errors[number] is not error:
                errors[number].__cause__ = error  # type: ignore[union-attr]
            for other in groups[number]:
                waiting.pop(other, None)

        def resume(layer: str | None) -> None:
            for run in group_of:
                if run in waiting and waiting[run] == layer:
                    try:
                        with run.altered(layer), run.noise:
                            waiting[run] = passes[run].switch()  # None at its end.
                    except Exception as error:  # A model's code raises anything.
                        fail(run, error)

        resume(None)
        order = list(self.modules.layers)
        while any(waiting.values()):
            layer = min(filter(None, waiting.values()), key=order.index)
            try:
                with self.weights.loaded(layer):
                    resume(layer)
            except Exception as error:  # Its weights cannot be read.
                for run in [run for run in waiting if waiting[run] == layer]:
                    fail(run, error)
            if progress is not None:
                progress(order.index(layer) + 1, len(order))
        return errors


def _run_part(forward: Forward, path: str, *args: object, **kwargs: object) -> object:
    turn = current_run().next_turn(path)
    _visit(Point(path, False, turn), [*args, *kwargs.values()])
    result = forward(*args, **kwargs)
    _visit(Point(path, True, turn), as_sequence(result))
    return result


def _run_router(forward: Forward, *args: object, **kwargs: object) -> object:
    """Run a router unseen, and once more as the first step of its experts.

    Other parts may run between the two, and the router's noise and ties belong to the experts.
    """
    with torch._C.DisableTorchFunction():
        result = forward(*args, **kwargs)

    def route_again() -> None:
        again = forward(*args, **kwargs)
        for old, new in zip(as_sequence(result), as_sequence(again), strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                old.copy_(new)

    current_run().route_again = route_again
    return result


def _run_experts(forward: Forward, *args: object, **kwargs: object) -> object:
    run = current_run()
    if run.route_again is not None:
        run.route_again()
        run.route_again = None
    return forward(*args, **kwargs)


def _run_like_a_layer(forward: Forward, path: str, *args: object, **kwargs: object) -> object:
    noise = current_run().noise
    noise.in_layer = True
    result = _run_part(forward, path, *args, **kwargs)
    noise.in_layer = False
    return result


def _run_rotary(forward: Forward, *args: object, **kwargs: object) -> object:
    with current_run().noise.at(ANGLE_ROUNDING):
        return forward(*args, **kwargs)
