"""Where an engine's model has its layers and parts, and which tensors of their calls matter."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.attention import decoder_layers
from vllm_toy.integration.patching import undone_by, wrap
from vllm_toy.integration.rotary import rotary_site
from vllm_toy.reference import layout
from vllm_toy.reference.layout import AttentionTensor, EngineModules


def stacks_in(model: nn.Module, vllm_config: Any) -> tuple[dict[str, nn.Module], str]:
    """The model's lists of layers, and the path of the one that attends to tokens."""
    attending = set(decoder_layers(vllm_config).values())
    stacks = layout.stacks_of(model)
    # A list whose layers hold one part each is known only by the attention in it.
    lists = ((path, x) for path, x in model.named_modules() if isinstance(x, nn.ModuleList))
    for path, stack in itertools.chain(stacks.items(), lists):
        if not attending.isdisjoint(stack.modules()):
            return stacks | {path: stack}, path
    raise UnsupportedError("no list of decoder layers was found in the engine's model")


def text_parts(model: nn.Module, vllm_config: Any) -> tuple[dict[str, nn.Module], EngineModules]:
    """The parts whose rows are tokens, and their description for the reference."""
    stacks, decoder = stacks_in(model, vllm_config)
    decoders = layout.stacks_like(stacks, decoder)
    beside = f"{layout.common_parent(decoders)}."
    parts = {path: x for path, x in outer_parts(model).items() if path.startswith(beside)}
    for stack in decoders:
        for path, layer in layout.layers_of(stacks[stack], stack).items():
            parts |= layout.parts_of(layer, path)
    norms = {path for path, module in parts.items() if layout.is_norm(module)}
    return parts, EngineModules(decoder, decoders, norms, [])


def layers_that_skip_tokens(layers: Mapping[str, nn.Module], vllm_config: Any) -> set[str]:
    """With fast prefill, the last layers that share another's cache get only tokens with logits."""
    skipping = set()
    attending = set(decoder_layers(vllm_config).values())
    for path in reversed(list(layers)) if vllm_config.cache_config.kv_sharing_fast_prefill else ():
        kernels = attending.intersection(layers[path].modules())
        if not all(getattr(x, "kv_sharing_target_layer_name", None) for x in kernels):
            break
        skipping.add(path)
    return skipping


def outer_parts(model: nn.Module) -> dict[str, nn.Module]:
    """Norms, and tables of positions. The rest shows in what the next layer gets."""
    outside = layout.outside_stacks(model)
    tables = [path for path, module in outside.items() if layout.is_embedding(module)]
    return {path: x for path, x in outside.items() if layout.is_norm(x) or path in tables[1:]}


def _is_activation(x: object) -> bool:
    """A float8 tensor is not one, since its scale travels apart from it."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.element_size() > 1


class Slots:
    """Names the tensors of one module's calls.

    vLLM carries the residual beside the hidden states, and adds it inside the next norm.
    """

    def __init__(self, module: nn.Module, is_layer: bool = False) -> None:
        self._names = list(inspect.signature(type(module).forward).parameters)[1:]
        self._is_layer = is_layer
        self._has_residual = is_layer or layout.is_norm(module)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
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
        if result is None:  # Some parts write into a buffer that they are given.
            result = kwargs.get("output")
        results = result if isinstance(result, tuple) else (result,)
        outputs = [x for x in results if _is_activation(x)]
        if not outputs:
            return {}
        if self._is_layer and len(outputs) > 1 and outputs[1].shape == outputs[0].shape:
            return {"output": outputs[0], "output_residual": outputs[1]}
        return {"output": outputs[0]}


def follow_logits(model_runner: Any, on_logits: Callable[[Tensor], None]) -> None:
    """Show the logits, `[rows, vocabulary]`, before the sampler changes them.

    The first that follow a call of the model are those to sample from.
    """

    def compute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits = original(*args, **kwargs)
        if logits is not None:
            on_logits(logits)
        return logits

    state = getattr(model_runner, "model_state", None)
    if hasattr(state, "compute_sample_logits"):
        wrap(state, "compute_sample_logits", compute)
    else:  # On Gaudi this is an adapter, outside the compiled regions.
        wrap(model_runner.model, "compute_logits", compute)


_PLATFORMS = ("cuda", "hip", "xpu", "hpu", "cpu", "oot", "native")


def platform_methods(module: nn.Module) -> list[str]:
    """The versions of `forward` for each platform. A model may call one directly."""
    return [f"forward_{name}" for name in _PLATFORMS if hasattr(type(module), f"forward_{name}")]


def around_calls(
    module: nn.Module,
    before: Callable[..., None],
    after: Callable[..., None],
    undo: contextlib.ExitStack,
    methods: Sequence[str],
) -> None:
    """`before` gets the module, args and kwargs, and `after` also the result.

    A direct call of one of `methods`, which skips the module's hooks, counts as a call too.
    """
    is_in_hooks = False

    def enter(*arguments: Any) -> None:
        nonlocal is_in_hooks
        is_in_hooks = True
        before(*arguments)

    def leave(*arguments: Any) -> None:
        nonlocal is_in_hooks
        is_in_hooks = False
        after(*arguments)

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_in_hooks:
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


Guard = Callable[[Callable[..., Any]], Callable[..., None]]
Write = Callable[[str, Tensor], None]  # Gets a slot, and `[rows, width]`.

_OPERANDS = (AttentionTensor.QUERY, AttentionTensor.KEY, AttentionTensor.VALUE)


def _parameters(module: nn.Module) -> list[str]:
    # A custom op's `forward` takes anything.
    forward = getattr(type(module), "forward_native", type(module).forward)
    return list(inspect.signature(forward).parameters)[1:]


def _is_kernel(module: nn.Module) -> bool:
    return _parameters(module)[:3] == list(_OPERANDS)


def tap_kernel(part: nn.Module, write: Write, guard: Guard, undo: contextlib.ExitStack) -> None:
    """Unless the part has no child that takes a query, a key and a value."""
    kernels = [child for child in part.children() if _is_kernel(child)]
    if len(kernels) == 1:
        _KernelTaps(part, kernels[0], write, guard).attach(undo)


class _KernelTaps:
    def __init__(self, part: nn.Module, kernel: nn.Module, write: Write, guard: Guard) -> None:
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
        """Only a tensor whose leading axes are the part's rows."""
        if not isinstance(x, Tensor) or x.element_size() == 1 or not self._num_rows:
            return
        if self._num_rows in (x.shape[:axes].numel() for axes in range(1, x.ndim)):
            self._write(slot.value, x.reshape(self._num_rows, -1))
