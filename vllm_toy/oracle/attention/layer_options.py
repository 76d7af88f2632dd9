"""The scale, window and softcap that transformers applies in each decoder layer of a checkpoint.

The model is built on the meta device and run on one token, with an attention function that only
notes its arguments. No weights are read, and no tensor takes memory.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.reference import layout
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.source import NoReference, OwnError, Source, attributed

# The numbers in a module's path. They name a layer in transformers and in an engine alike.
LayerKey = tuple[int, ...]

_IMPLEMENTATION = "vllm_toy_options"


class AttentionOptions(NamedTuple):
    """The settings of one layer's attention that a checkpoint determines."""

    scale: float
    window: int | None = None  # The keys that a query sees, with its own.
    softcap: float | None = None

    @classmethod
    def of(cls, spec: AttentionSpec) -> "AttentionOptions":
        assert spec.scale is not None
        return cls(spec.scale, spec.band.window, spec.softcap)

    def applied_to(self, spec: AttentionSpec) -> AttentionSpec:
        return dataclasses.replace(spec, scale=self.scale, window=self.window, softcap=self.softcap)


class LayerOptions(NamedTuple):
    """What transformers applies in one layer."""

    options: AttentionOptions  # As it gives them to its attention function.
    query_scale: float = 1.0  # What it multiplies the query by first, in place of a scale.


class CheckpointOptions(NamedTuple):
    """The options of all decoder layers of a checkpoint."""

    model_type: str  # Of the text model.
    layers: dict[LayerKey, LayerOptions]  # Without those that have no plain causal attention.


def layer_key(path: str) -> LayerKey:
    return tuple(int(part) for part in path.split(".") if part.isdecimal())


def read_options(source: Source) -> CheckpointOptions:
    """Read each layer's options from transformers' own modules.

    Raises `NoReference` if transformers has none for this checkpoint, and `OwnError` if our code
    fails.
    """
    try:
        # The caller's random numbers stay as they were.
        with _quietly(), torch.random.fork_rng(devices=[]), torch.no_grad():
            checkpoint = _checkpoint(source)
            with torch.device("meta"):
                decoder = _decoder(checkpoint)
                layers = _inline(decoder) or _AttentionTracer(decoder, source.max_model_len).trace()
    except NoReference:
        raise
    except InputError as error:  # Its advice is for those who need the whole reference.
        raise NoReference(str(error).partition(";")[0]) from None
    except Exception as error:  # A model's code raises anything.
        raise attributed(error) from error
    return CheckpointOptions(checkpoint.config.get_text_config().model_type, layers)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers, whose warnings about slow paths would read as the server's."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _checkpoint(source: Source) -> Checkpoint:
    """Open the checkpoint without its remote code and without its quantisation."""
    overrides = source.overrides | {"quantization_config": None}
    checkpoint = Checkpoint(
        dataclasses.replace(source, overrides=overrides, trust_remote_code=False)
    )
    config = checkpoint.config
    names = list(config.architectures or ())
    # A model of its own may borrow another family's configuration.
    is_foreign = names and not any(hasattr(transformers, name) for name in names)
    if is_foreign and config.get_text_config() is config:
        raise NoReference(f"transformers has no {names[0]}")
    return checkpoint


def _decoder(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config.get_text_config()
    if type(config) in transformers.MODEL_MAPPING:
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    else:
        model = checkpoint.new_model(attn_implementation="eager")
    return model.get_decoder().eval()


def _inline(decoder: Any) -> dict[LayerKey, LayerOptions]:
    """The scales of a family whose modules call no attention function. Empty for any other."""
    inline = quirks_of(decoder.config.model_type).inline_attention
    if inline is None:
        return {}
    return {
        layer_key(path): LayerOptions(AttentionOptions(float(inline.scale_of(module))))
        for path, module in decoder.named_modules()
        if type(module).__name__ == inline.class_name
    }


class _LayerDone(Exception):
    """Raised to skip the rest of a layer."""


class _ZeroScalars(TorchFunctionMode):
    """Makes a meta tensor read as zero where code branches on it, as RoPE does on the length."""

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function in (Tensor.__bool__, Tensor.item) and args[0].is_meta:
            return False
        return function(*args, **kwargs or {})


class _Mask(NamedTuple):
    """A mask that the model asked transformers to build."""

    tensor: Tensor  # What the model was given in its place.
    sees: Callable[..., Tensor]  # Of (batch, head, query, key).
    size: int | None  # Of a window or a chunk.

    def is_causal_window(self, length: int) -> bool:
        """Whether the last two of `length` rows see just the last `size` keys. Chunks do not."""
        keys = torch.arange(length, device="cpu")
        rows = keys[-2:, None]
        distance = rows - keys
        wanted = (distance >= 0) & (distance < (self.size or length))
        try:
            seen = self.sees(keys[0], keys[0], rows, keys)
        except RuntimeError:  # It reads one of the model's tensors, which have no values.
            return False
        return not seen.is_meta and bool((seen == wanted).all())


class _AttentionTracer:
    """Runs a decoder on the meta device, each layer as far as its attention, and notes options."""

    def __init__(self, decoder: Any, max_length: int | None) -> None:
        self._decoder = decoder
        self._max_length = max_length or 2**16
        self._paths = {module: path for path, module in decoder.named_modules()}
        self._masks: list[_Mask] = []
        self._is_plain = functools.cache(
            lambda number: self._masks[number].is_causal_window(self._max_length)
        )
        self._seen: dict[LayerKey, set[LayerOptions | None]] = {}
        self._layers_return_tuples = False

    def trace(self) -> dict[LayerKey, LayerOptions]:
        transformers.AttentionInterface.register(_IMPLEMENTATION, self._attend)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, self._mask)
        self._decoder.set_attn_implementation(_IMPLEMENTATION)
        for stack in layout.stacks_of(self._decoder).values():
            for layer in stack.children():
                self._shorten(layer)
        if self._run() is not None:
            self._layers_return_tuples = True
            error = self._run()
            if error is not None and not self._seen:  # The layers before an error still count.
                raise error
        settled = {key: calls.pop() for key, calls in self._seen.items() if len(calls) == 1}
        return {key: applied for key, applied in settled.items() if applied is not None}

    def _run(self) -> Exception | None:
        """Run one token and return transformers' error, if any. An error of ours is raised."""
        token = torch.ones(1, 1, dtype=torch.long)
        try:
            with _ZeroScalars():
                self._decoder(input_ids=token, attention_mask=token, use_cache=False)
        except Exception as error:
            if isinstance(attributed(error), OwnError):
                raise
            return error
        return None

    def _shorten(self, layer: nn.Module) -> None:
        """Skip experts, which route by values, and stateful parts, which may launch kernels."""
        for part in layout.parts_of(layer).values():
            kind = layout.kind_of(part)
            if kind == layout.PartKind.LINEAR_ATTENTION:
                part.forward = _hidden_states
            elif kind == layout.PartKind.EXPERTS:
                part.forward = _end_layer
        layer.forward = functools.partial(self._run_layer, layer.forward)

    def _run_layer(self, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        with contextlib.suppress(_LayerDone):
            return forward(*args, **kwargs)
        hidden = _hidden_states(*args, **kwargs)
        return (hidden, None) if self._layers_return_tuples else hidden

    def _mask(
        self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object
    ) -> Tensor:
        self._masks.append(_Mask(torch.zeros(1, 1, 1, 1), mask_function, local_size))
        return self._masks[-1].tensor

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> None:
        applied = self._applied(module, query.shape[-1], attention_mask, options)
        self._seen.setdefault(layer_key(self._paths[module]), set()).add(applied)
        raise _LayerDone

    def _applied(
        self, module: nn.Module, head_size: int, mask: Tensor | None, options: dict[str, Any]
    ) -> LayerOptions | None:
        """The options of one attention call, or None unless its mask is a plain causal window.

        The window comes from the mask, since only FlashAttention reads `sliding_window`.
        """
        number = next((n for n, made in enumerate(self._masks) if made.tensor is mask), None)
        if number is None or not self._is_plain(number):
            return None
        scale = head_size**-0.5 if options.get("scaling") is None else float(options["scaling"])
        window = self._masks[number].size or None
        # OPT and its like scale the query themselves, and pass 1.
        query_scale = float(getattr(module, "scaling", 1.0)) if scale == 1.0 else 1.0
        return LayerOptions(
            AttentionOptions(scale, window, options.get("softcap") or None), query_scale
        )


def _hidden_states(*args: object, **kwargs: object) -> Tensor:
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))


def _end_layer(*args: object, **kwargs: object) -> None:
    raise _LayerDone
