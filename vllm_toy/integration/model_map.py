"""Where an engine's model has its layers and parts, and which tensors of their calls matter."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration.attention import decoder_layers
from vllm_toy.integration.patching import wrap
from vllm_toy.reference import layout
from vllm_toy.reference.layout import EngineModules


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
