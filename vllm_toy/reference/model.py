"""transformers' model, run on many inputs in step, so that each layer is read only once."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, MutableMapping, Sequence

import greenlet
import torch
import transformers
from torch import Tensor, nn

from vllm_toy.reference import attention, layout
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import AT_LOGITS, Point
from vllm_toy.reference.noise import ANGLE_ROUNDING, Roundings
from vllm_toy.reference.run import CURRENT, Finished, Run, current_run
from vllm_toy.reference.source import Formats, NoReference, attributed, first_line
from vllm_toy.reference.weights import Weights

Forward = Callable[..., object]
Progress = Callable[[int, int], None]  # Gets the layers that are done, and all layers.


def _without_memory(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
    return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)


def _build(checkpoint: Checkpoint) -> transformers.PreTrainedModel:
    """Without weights, but with its buffers, such as RoPE's frequencies."""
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
    def __init__(self, checkpoint: Checkpoint, formats: Formats) -> None:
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

        self.stacks = layout.stacks_of(self.model)
        self.decoder = self._find_decoder()
        self.decoders = layout.stacks_like(self.stacks, self.decoder)
        self.text_model = layout.common_parent(self.decoders)
        self.layers: dict[str, nn.Module] = {}  # In the order in which they first run.
        for path in sorted(self.stacks, key=lambda path: path in self.decoders):
            self.layers |= layout.layers_of(self.stacks[path], path)
        self.outside = layout.outside_stacks(self.model)
        self.weights = Weights(self.model, checkpoint, self.layers, getattr(torch, formats.dtype))
        self._tuple_lengths: dict[str, int] = {}  # Of a stack's results; 0 for a bare tensor.
        # Layers that were seen to leave something for later ones, such as shared keys and values.
        self.feeding: set[str] = set()
        self._take_over_modules()

    def _find_decoder(self) -> str:
        inside = set(self.model.get_decoder().modules())
        candidates = [path for path, stack in self.stacks.items() if stack in inside]
        if not candidates or self.model.config.is_encoder_decoder:
            raise NoReference("it is not a stack of causal decoder layers")
        return candidates[-1]

    def _take_over_modules(self) -> None:
        def take_over(module: nn.Module, forward: Forward, *args: str) -> None:
            module.forward = functools.partial(forward, module.forward, *args)

        for path, layer in self.layers.items():
            take_over(layer, self._run_layer, path)
            router = layout.router_of(layer)
            if router is not None:
                take_over(router, _run_router)
                take_over(layer.get_submodule("experts"), _run_experts)
            for part_path, part in layout.parts_of(layer, path).items():
                take_over(part, _run_part, part_path)
        for path, module in self.outside.items():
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
        run.in_decoder = stack in self.decoders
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
            if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
                logits = self.model(**inputs, use_cache=False, logits_to_keep=run.scored).logits
            else:
                logits = self.model(**inputs, use_cache=False).logits[:, run.scored]
            _visit(AT_LOGITS, [logits])

    def layers_besides(self, wanted: Iterable[str]) -> frozenset[str]:
        return frozenset(self.layers) - set(wanted)

    def run(self, runs: Sequence[Run], progress: Progress | None = None) -> None:
        """Each layer sees the runs in the order given."""
        (error,) = self.run_apart([runs], progress)
        if error is not None:
            raise error

    @torch.no_grad()
    def run_apart(
        self, groups: Sequence[Sequence[Run]], progress: Progress | None = None
    ) -> list[Exception | None]:
        """As `run`, but an error ends only its own group of runs. Return each group's error."""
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
        order = list(self.layers)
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
    """Other parts may run before its experts do, and its noise and ties belong to the experts.

    So it runs unseen here, and once more as their first step.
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
