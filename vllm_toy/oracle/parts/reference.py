"""transformers' model, run on many inputs in step, so that each layer is read only once."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence

import greenlet
import torch
import transformers
from torch import Tensor, nn

from vllm_toy.errors import ToyError
from vllm_toy.oracle.op import Progress
from vllm_toy.oracle.parts import attention, layout
from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference, first_line
from vllm_toy.oracle.parts.files import WeightFiles
from vllm_toy.oracle.parts.layout import AT_LOGITS, Point
from vllm_toy.oracle.parts.noise import ANGLE_ROUNDING, Roundings
from vllm_toy.oracle.parts.run import CURRENT, Finished, Run, current_run
from vllm_toy.oracle.parts.source import Formats
from vllm_toy.oracle.parts.weights import Weights

Forward = Callable[..., object]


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


class Reference:
    def __init__(self, checkpoint: Checkpoint, formats: Formats) -> None:
        self.checkpoint = checkpoint
        self.formats = formats
        self.roundings = Roundings.of(formats)
        files = WeightFiles(checkpoint)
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
        self.layers: dict[str, nn.Module] = {}  # In the order in which they run.
        for path in sorted(self.stacks, key=lambda path: path == self.decoder):
            self.layers |= layout.layers_of(self.stacks[path], path)
        self.outside = layout.outside_stacks(self.model)
        self.weights = Weights(self.model, files, self.layers, getattr(torch, formats.dtype))
        self._tuple_lengths: dict[str, int] = {}  # Of a stack's results; 0 for a bare tensor.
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
        run.in_decoder = stack == self.decoder
        result = _run_like_a_layer(forward, path, *args, **kwargs)
        self._tuple_lengths[stack] = len(result) if isinstance(result, tuple) else 0
        return result

    def _skip(self, path: str, hidden: Tensor | None) -> object:
        assert hidden is not None
        output = hidden.clone()
        _visit(Point(path, is_output=True), [output])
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

    @torch.no_grad()
    def run(self, runs: Sequence[Run], progress: Progress | None = None) -> None:
        """Each layer sees the runs in the order given."""
        passes = {run: greenlet.greenlet(functools.partial(self._forward, run)) for run in runs}
        waiting = {run: _resume(run, passes[run], None) for run in runs}
        order = list(self.layers)
        while any(waiting.values()):
            layer = min(filter(None, waiting.values()), key=order.index)
            with self.weights.loaded(layer):
                for run in runs:
                    if waiting[run] == layer:
                        waiting[run] = _resume(run, passes[run], layer)
            if progress is not None:
                progress(order.index(layer) + 1, len(order))


def _resume(run: Run, forward_pass: greenlet.greenlet, layer: str | None) -> str | None:
    """Return the layer that it then waits for, or None at its end."""
    try:
        with run.altered(layer), run.noise:
            return forward_pass.switch()
    except (ToyError, MemoryError, OSError):
        raise
    except Exception as error:  # A model's code raises anything.
        raise NoReference(f"transformers cannot run it: {first_line(error)}") from error


def _run_part(forward: Forward, path: str, *args: object, **kwargs: object) -> object:
    _visit(Point(path, is_output=False), [*args, *kwargs.values()])
    result = forward(*args, **kwargs)
    _visit(Point(path, is_output=True), as_sequence(result))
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
