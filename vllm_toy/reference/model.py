"""The reference: transformers' model in float32, with one layer and one expert in memory at a time.

Many forward passes advance together. Each is a greenlet that waits before a layer, and before an
expert, until the others have caught up, so every weight is read only once.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
import transformers
from torch import Tensor, nn

from vllm_toy.reference import attention, layout, routing
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.device import OnCpu, device_named, full_precision, plain_kernels
from vllm_toy.reference.layout import LOGITS, PartId, Point
from vllm_toy.reference.module_map import ModuleMap, Stream
from vllm_toy.reference.noise import ANGLE_ROUNDING, Roundings
from vllm_toy.reference.positions import place_videos_as_vllm
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.run import (
    AFTER_EXPERTS,
    CURRENT,
    Expert,
    Finished,
    Pass,
    Run,
    current_run,
    wait_for,
)
from vllm_toy.reference.source import Formats, NoReference, attributed, first_line
from vllm_toy.reference.weights import Weights

Place = TypeVar("Place", str, Expert)  # What a run waits for: a layer, or an expert.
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


def _shape_of(values: Iterable[object]) -> torch.Size | None:
    x = first_tensor(values)
    return None if x is None else x.shape


def _visit(point: Point, values: Iterable[object]) -> None:
    run = current_run()
    with torch._C.DisableTorchFunction():  # Much quicker than noise of size zero.
        x = first_tensor(values)
        # A module that reads only ids, such as an embedding, still gets its turn at its output.
        if x is not None:
            run.observer.visit(point, x)


def _real_frames(arguments: Sequence[object]) -> Tensor | None:
    """`[sounds, frames]` on the CPU: those that are visible under a layer's mask, if any."""
    hidden = first_tensor(arguments)
    rows = None if hidden is None else hidden.shape[:-1]
    for x in arguments:
        if isinstance(x, Tensor) and x.ndim == 4 and (len(x), x.shape[-1]) == rows:
            visible = x if x.dtype == torch.bool else x > torch.finfo(torch.float16).min / 2
            return visible.any(dim=(1, 2)).cpu()
    return None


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
        dtype = getattr(torch, formats.dtype)
        if checkpoint.has_vision_tower and quirks_of(checkpoint.config.model_type).has_video_times:
            place_videos_as_vllm(self.model, dtype)
        try:
            self.weights = Weights(self.model, checkpoint, self.modules.layers, dtype, self.device)
        except RuntimeError as error:  # Such as a GPU that is full.
            raise attributed(error) from error
        self._tuple_lengths: dict[str, int] = {}  # Of a stack's results; 0 for a bare tensor.
        self._reshaping: set[str] = set()  # Stacks such as mergers of patches, which always run.
        # Layers that were seen to leave something for later ones, such as shared keys and values.
        self.feeding: set[str] = set()
        self._take_over_modules()

    @functools.cached_property
    def on_cpu(self) -> "ReferenceModel":
        """This reference or its twin, whose modules can be called with tensors on the CPU."""
        is_on_cpu = self.device.type == "cpu"
        return self if is_on_cpu else ReferenceModel(self.checkpoint, self.formats, self.task)

    def peak_weight_bytes(self) -> int:
        """Return the most memory that weights take at once, on the reference's device."""
        return self.weights.peak_bytes()

    def active_parameters(self) -> int:
        """Count the parameters that one token is multiplied with in the decoder's layers."""
        per_token = routing.experts_per_token(self.model.config.get_text_config())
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

        for path in self.weights.taking_turns:
            take_over(self.model.get_submodule(path), _run_in_turns)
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
        if path not in run.skipped or not self._can_skip(stack):
            wait_for(path)
        if path in run.skipped and self._can_skip(stack):
            return self._skip(path, first_tensor([*args, *kwargs.values()]))
        run.in_decoder = stack in self.modules.decoders
        if self.modules.stream_of(path) == Stream.AUDIO:
            with torch._C.DisableTorchFunction():
                run.observer.padded(_real_frames([*args, *kwargs.values()]))
        shared = [x for x in (*args, *kwargs.values()) if isinstance(x, MutableMapping)]
        before = [dict(x) for x in shared]
        result = _run_like_a_layer(forward, path, *args, **kwargs)
        for old, new in zip(before, shared, strict=True):
            if any(old.get(key) is not x for key, x in new.items()):
                self.feeding.add(path)
        if _shape_of(as_sequence(result)) != _shape_of([*args, *kwargs.values()]):
            self._reshaping.add(stack)
        self._tuple_lengths[stack] = len(result) if isinstance(result, tuple) else 0
        return result

    def _can_skip(self, stack: str) -> bool:
        """Whether a layer's input is known to be able to stand in for its result."""
        return stack in self._tuple_lengths and stack not in self._reshaping

    def _skip(self, path: str, hidden: Tensor | None) -> object:
        assert hidden is not None
        output = hidden.clone()
        _visit(Point(path, True, current_run().next_turn(path)), [output])
        length = self._tuple_lengths[layout.parent_of(path)]
        return (output, *[None] * (length - 1)) if length else output

    def _forward(self, run: Run) -> None:
        if self.device.type != "cpu":
            run = replace(run, observer=OnCpu(run.observer))
        CURRENT.set(run)
        # Observers write into the tensors that they are shown.
        inputs = {name: x.to(self.device, copy=True) for name, x in run.inputs.items()}
        scored = run.scored.to(self.device)
        with contextlib.suppress(Finished):
            _visit(self.output_point, [self.task.output(self.model, inputs, scored)])

    @torch.no_grad()
    def embed(self, token_ids: Tensor) -> Tensor:
        """Return the embeddings of `[n]` ids, `[n, hidden]`, as a client computes them."""
        embedding = self.model.get_input_embeddings()
        return type(embedding).forward(embedding, token_ids)  # Outside any run, so without hooks.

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
        passes = _Passes(groups, self._forward)
        order = list(self.modules.layers)
        try:
            with full_precision(), plain_kernels(self.device):
                passes.resume(None)
                while layers := passes.awaited(str):
                    layer = min(layers, key=order.index)
                    self._serve(layer, passes)
                    if progress is not None:
                        progress(order.index(layer) + 1, len(order))
        finally:
            self.weights.release()
        return passes.errors

    def _serve(self, layer: str, passes: "_Passes") -> None:
        """Take the runs that wait for this layer through it."""
        try:
            with self.weights.loaded(layer):
                passes.resume(layer)
                while experts := passes.awaited(Expert):
                    passes.resume(min(experts))
        except Exception as error:  # Its weights cannot be read.
            passes.fail_all_at(layer, error)


class _Passes:
    """The runs that are under way, and what each waits for. An error ends a run's whole group."""

    def __init__(self, groups: Sequence[Sequence[Run]], forward: Callable[[Run], None]) -> None:
        self.errors: list[Exception | None] = [None] * len(groups)
        self._groups = groups
        self._group_of = {run: number for number, group in enumerate(groups) for run in group}
        self._passes = {run: Pass(functools.partial(forward, run)) for run in self._group_of}
        self._waiting: dict[Run, str | Expert | None] = dict.fromkeys(self._group_of)

    def awaited(self, kind: type[Place]) -> set[Place]:
        return {place for place in self._waiting.values() if isinstance(place, kind)}

    def resume(self, place: str | Expert | None) -> None:
        """Let the runs that wait for `place` go on, in their order."""
        for run in self._waiting_for(place):
            try:
                with run.noise:
                    self._waiting[run] = self._passes[run].switch()  # None at its end.
            except Exception as error:  # A model's code raises anything.
                self._fail(run, error)

    def fail_all_at(self, layer: str, error: Exception) -> None:
        for run in self._waiting_for(layer):
            self._fail(run, error)

    def _waiting_for(self, place: str | Expert | None) -> Iterator[Run]:
        waiting = self._waiting
        return (run for run in self._group_of if run in waiting and waiting[run] == place)

    def _fail(self, run: Run, error: Exception) -> None:
        number = self._group_of[run]
        restated = self.errors[number] = attributed(error)
        if restated is not error:
            restated.__cause__ = error
        # The other groups may need the memory that this one's frames hold.
        traceback.clear_frames(error.__traceback__)
        for other in self._groups[number]:
            self._waiting.pop(other, None)
            self._passes.pop(other, None)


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


def _run_in_turns(forward: Forward, *args: object, **kwargs: object) -> object:
    """Run experts, and wait. Runs need different experts, so they would leave in any order."""
    result = forward(*args, **kwargs)
    wait_for(AFTER_EXPERTS)
    return result


def _run_like_a_layer(forward: Forward, path: str, *args: object, **kwargs: object) -> object:
    noise = current_run().noise
    noise.in_layer = True
    result = _run_part(forward, path, *args, **kwargs)
    noise.in_layer = False
    return result


def _run_rotary(forward: Forward, *args: object, **kwargs: object) -> object:
    with current_run().noise.at(ANGLE_ROUNDING):
        return forward(*args, **kwargs)
