"""The taps on an engine's modules, which `verify` and shadow mode share.

`EngineLayout` finds the model's layers and parts. A `ModuleTap` hooks one of them, names the
tensors of its calls, and reports each call to a `ModuleSink`. There are two sinks:
`integration/recording.py` writes every row to disk, and `shadow/model/sample.py` copies a few
tokens' rows to the host. Hooks work only where Python calls the modules, so a compiled model
never gets any.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.attention import decoder_layers, is_kv_only
from vllm_toy.integration.patching import undone_by, wrap
from vllm_toy.integration.protocols import Guard
from vllm_toy.integration.rotary import rotary_site
from vllm_toy.reference import layout
from vllm_toy.reference.layout import AttentionTensor, EngineModules

# Adds a tap's hooks, which last until the stack closes.
AddHooks = Callable[[contextlib.ExitStack], None]

_PLATFORMS = ("cuda", "hip", "xpu", "hpu", "cpu", "oot", "native")
_OPERANDS = (AttentionTensor.QUERY, AttentionTensor.KEY, AttentionTensor.VALUE)


class ModuleSink(Protocol):
    """Receives the calls of tapped modules, and takes their tensors from the tap if it wants them.

    The guard around these methods gets what they return.
    """

    def on_input(
        self, tap: "ModuleTap", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object: ...

    def on_output(self, tap: "ModuleTap", kwargs: dict[str, Any], result: Any) -> object: ...


class ModuleTap:
    """Hooks one module, and names the tensors of its calls. Each is `[..., width]`.

    A "part" is a child of a layer, and an "outer" module lies outside every list of layers. vLLM
    carries the residual beside the hidden states and adds it inside the next norm, so layers and
    norms have slots for it.
    """

    def __init__(
        self, path: str, module: nn.Module, role: Literal["layer", "part", "outer"]
    ) -> None:
        self.path = path
        self.module = module
        self.role = role
        self.is_norm = layout.is_norm(module)
        self._names = list(inspect.signature(type(module).forward).parameters)[1:]
        self._has_residual = role == "layer" or self.is_norm

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The slots "input" and "input_residual", as far as the call has them."""
        named = dict(zip(self._names, args, strict=False)) | kwargs
        others = [named.get("residual"), named.get("output")]
        inputs = [x for x in (*args, *kwargs.values()) if _is_activation(x)]
        if not inputs:
            return {}
        hidden = next((x for x in inputs if not any(x is other for other in others)), inputs[0])
        # A fused norm takes `*args`, so its residual has no name.
        residuals = [x for x in inputs if x is not hidden and x.shape == hidden.shape]
        if self._has_residual and residuals:
            return {"input": hidden, "input_residual": residuals[0]}
        return {"input": hidden}

    def outputs(self, kwargs: dict[str, Any], result: Any) -> dict[str, Tensor]:
        """The slots "output" and "output_residual", as far as the call has them."""
        if result is None:  # Some parts write into a buffer that they are given.
            result = kwargs.get("output")
        results = result if isinstance(result, tuple) else (result,)
        outputs = [x for x in results if _is_activation(x)]
        if not outputs:
            return {}
        if self.role == "layer" and len(outputs) > 1 and outputs[1].shape == outputs[0].shape:
            return {"output": outputs[0], "output_residual": outputs[1]}
        return {"output": outputs[0]}

    def platform_methods(self) -> list[str]:
        """The module's versions of `forward` for each platform. A model may call one directly."""
        names = (f"forward_{platform}" for platform in _PLATFORMS)
        return [name for name in names if hasattr(type(self.module), name)]

    def connect(self, sink: ModuleSink, guard: Guard, methods: Sequence[str]) -> AddHooks:
        """Return a function that hooks the module, so that `sink` hears of its calls.

        A direct call of one of `methods`, which skips the module's hooks, counts as a call too.
        """
        before = guard(functools.partial(sink.on_input, self))
        after = guard(functools.partial(sink.on_output, self))
        return functools.partial(_add_hooks, self.module, before, after, methods)


def _is_activation(x: object) -> bool:
    """Whether `x` holds hidden states. Float8 does not count, since its scale travels apart."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.element_size() > 1


def _add_hooks(
    module: nn.Module,
    before: Callable[..., None],
    after: Callable[..., None],
    methods: Sequence[str],
    undo: contextlib.ExitStack,
) -> None:
    is_in_call = False

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal is_in_call
        is_in_call = True
        before(args, kwargs)

    def leave(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        nonlocal is_in_call
        is_in_call = False
        after(kwargs, result)

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_in_call:
            return original(*args, **kwargs)
        enter(module, args, kwargs)
        result = original(*args, **kwargs)
        leave(module, args, kwargs, result)
        return result

    # Outermost, so that what other hooks do counts as the module's doing.
    undo.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
    undo.enter_context(module.register_forward_hook(leave, with_kwargs=True))
    if methods:
        with undone_by(undo):
            for name in methods:
                wrap(module, name, forward)


class EngineLayout:
    """Where an engine's model has its lists of layers, and which of its modules to tap."""

    def __init__(self, model: nn.Module, vllm_config: Any) -> None:
        self._model = model
        self._attending = set(decoder_layers(vllm_config).values())
        self._has_fast_prefill = vllm_config.cache_config.kv_sharing_fast_prefill
        self.stacks = layout.stacks_of(model)
        self.decoder, stack = self._find_decoder()
        self.stacks[self.decoder] = stack
        # A looped model may have several. Every other list is an encoder's, of any modality.
        self.decoders = layout.stacks_like(self.stacks, self.decoder)
        self._decoder_prefix = f"{layout.common_parent(self.decoders)}."

    def _find_decoder(self) -> tuple[str, nn.Module]:
        """The list of layers that attends to tokens, and its path."""
        # A list whose layers hold one part each is known only by the attention in it.
        lists = (x for x in self._model.named_modules() if isinstance(x[1], nn.ModuleList))
        for path, stack in itertools.chain(self.stacks.items(), lists):
            if not self._attending.isdisjoint(stack.modules()):
                return path, stack
        raise UnsupportedError("no list of decoder layers was found in the engine's model")

    def layers(self, stack: str) -> dict[str, nn.Module]:
        return layout.layers_of(self.stacks[stack], stack)

    def has_token_rows(self, path: str) -> bool:
        """Whether the module's rows are the step's tokens, and not an encoder's inputs."""
        return path.startswith(self._decoder_prefix)

    def all_taps(self) -> list[ModuleTap]:
        """A tap for every layer, part and outer module, the encoders' too."""
        return [*self._taps_in(self.stacks), *self._outer_taps()]

    def decoder_taps(self) -> list[ModuleTap]:
        """A tap for each part and outer module whose rows are tokens."""
        outer = [tap for tap in self._outer_taps() if self.has_token_rows(tap.path)]
        return outer + [tap for tap in self._taps_in(self.decoders) if tap.role == "part"]

    def describe(self, taps: Iterable[ModuleTap]) -> EngineModules:
        """The decoder and these taps, as the reference needs to know them."""
        norms = {tap.path for tap in taps if tap.is_norm}
        return EngineModules(self.decoder, self.decoders, norms, [])

    def _taps_in(self, stacks: Iterable[str]) -> Iterator[ModuleTap]:
        for stack in stacks:
            for path, layer in self.layers(stack).items():
                if _is_of_another_stage(layer):
                    continue
                yield ModuleTap(path, layer, "layer")
                for part_path, part in layout.parts_of(layer, path).items():
                    yield ModuleTap(part_path, part, "part")

    def _outer_taps(self) -> Iterator[ModuleTap]:
        """Tap the outer norms and tables of positions. The rest shows in the next layer's input."""
        outside = layout.outside_stacks(self._model)
        tables = [path for path, module in outside.items() if layout.is_embedding(module)]
        for path, module in outside.items():
            if layout.is_norm(module) or path in tables[1:]:
                yield ModuleTap(path, module, "outer")

    def layers_that_skip_tokens(self) -> set[str]:
        """The last layers that share another's cache, if fast prefill is on.

        Those layers get only the tokens that have logits. From vLLM 0.36 on, so may the layer
        before them, whose keys and values are then computed apart.
        """
        skipping = set()
        layers = self.layers(self.decoder) if self._has_fast_prefill else {}
        for path, layer in reversed(layers.items()):
            if _is_of_another_stage(layer):
                continue
            kernels = self._attending.intersection(layer.modules())
            is_shared = all(getattr(x, "kv_sharing_target_layer_name", None) for x in kernels)
            if not is_shared and not any(map(is_kv_only, kernels)):
                break
            skipping.add(path)
        return skipping


def _is_of_another_stage(layer: nn.Module) -> bool:
    """Whether this only holds a layer's place in a pipeline. Some models call it all the same."""
    return type(layer).__name__ == "PPMissingLayer"


def tap_kernel(
    part: nn.Module, write: Callable[[str, Tensor], None], guard: Guard, undo: contextlib.ExitStack
) -> None:
    """Tap what an attention part's kernel and rotary layer get and return.

    `write` gets a slot and `[rows, width]`. Nothing is tapped unless exactly one child of the part
    takes a query, a key and a value.
    """
    kernels = [child for child in part.children() if _is_kernel(child)]
    if len(kernels) == 1:
        _KernelTaps(part, kernels[0], write, guard).attach(undo)


def _parameters(module: nn.Module) -> list[str]:
    # A custom op's `forward` takes anything.
    forward = getattr(type(module), "forward_native", type(module).forward)
    return list(inspect.signature(forward).parameters)[1:]


def _is_kernel(module: nn.Module) -> bool:
    return _parameters(module)[:3] == list(_OPERANDS)


class _KernelTaps:
    """The hooks inside one attention part. Their tensors say where in the part a fault is."""

    def __init__(
        self, part: nn.Module, kernel: nn.Module, write: Callable[[str, Tensor], None], guard: Guard
    ) -> None:
        self._part = part
        self._kernel = kernel
        self._write = write
        self._guard = guard
        self._head_size = getattr(kernel, "head_size", 0)
        self._site = rotary_site(part, self._head_size) if self._head_size else None
        self._watching = contextlib.ExitStack()
        self._num_rows = 0
        self.before_rope = guard(self._before_rope)
        self.after_rope = guard(self._after_rope)

    def attach(self, undo: contextlib.ExitStack) -> None:
        part = self._part
        kernel = self._kernel
        guard = self._guard
        handles = [
            part.register_forward_pre_hook(guard(self._enter), with_kwargs=True),
            part.register_forward_hook(lambda *_: self._watching.close()),
            # Outermost, so that what other hooks do counts as the kernel's doing.
            kernel.register_forward_pre_hook(guard(self._on_input), prepend=True, with_kwargs=True),
            kernel.register_forward_hook(guard(self._on_output)),
        ]
        for handle in handles:
            undo.enter_context(handle)
        undo.callback(self._watching.close)

    def _enter(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        hidden = next((x for x in tensors if x.is_floating_point() and x.ndim > 1), None)
        self._num_rows = 0 if hidden is None else hidden.shape[:-1].numel()
        if self._site is not None:  # All layers share it, so it is watched only meanwhile.
            self._watching.enter_context(self._site.watched(self))

    def _on_input(self, kernel: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(zip(_OPERANDS, args, strict=False)) | kwargs
        for slot in _OPERANDS:
            self._note(slot, named.get(slot))

    def _on_output(self, kernel: nn.Module, args: tuple[Any, ...], result: object) -> None:
        self._note(AttentionTensor.ATTENDED, result)

    def _before_rope(self, pair: Sequence[Tensor | None]) -> None:
        self._note_pair((AttentionTensor.UNROTATED_QUERY, AttentionTensor.UNROTATED_KEY), pair)

    def _after_rope(self, pair: Sequence[Tensor | None]) -> None:
        self._note_pair((AttentionTensor.ROTATED_QUERY, AttentionTensor.ROTATED_KEY), pair)

    def _note_pair(self, slots: Sequence[AttentionTensor], pair: Sequence[Tensor | None]) -> None:
        assert self._site is not None
        for slot, x in zip(slots, pair, strict=False):
            row_size = self._num_rows * self._head_size
            if x is not None and row_size and x.numel() % row_size == 0:
                self._note(slot, self._site.by_head(x, x.numel() // row_size))

    def _note(self, slot: AttentionTensor, x: object) -> None:
        """Write `x` if its leading axes are the part's rows."""
        if not isinstance(x, Tensor) or x.element_size() == 1 or not self._num_rows:
            return
        if self._num_rows in (x.shape[:axes].numel() for axes in range(1, x.ndim)):
            self._write(slot.value, x.reshape(self._num_rows, -1))


def follow_logits(model_runner: Any, *listeners: Callable[[Tensor], None]) -> None:
    """Give each listener the logits, `[rows, vocabulary]`, before the sampler changes them.

    The first logits that follow a call of the model are those to sample from.
    """

    def compute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits = original(*args, **kwargs)
        for on_logits in listeners if logits is not None else ():
            on_logits(logits)
        return logits

    state = getattr(model_runner, "model_state", None)
    if hasattr(state, "compute_sample_logits"):
        wrap(state, "compute_sample_logits", compute)
    else:  # On Gaudi this is an adapter, outside the compiled regions.
        wrap(model_runner.model, "compute_logits", compute)
