"""Captures attention calls that Python makes, by wrapping the function that runs the kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_toy.integration.attention import LatentView
from vllm_toy.integration.caches import KV, dequantise
from vllm_toy.integration.capture.base import CallListener, Capture, listeners_of
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention

# Places among the arguments of a back end's `forward`, which begin with the layer.
_QUERY, _KEY, _VALUE, _STORAGE, _METADATA = range(1, 6)
# Places among the arguments of an MLA layer's `forward_impl`.
_MLA_QUERY, _MLA_LATENT, _MLA_ROTARY_KEY, _MLA_STORAGE, _MLA_METADATA = range(5)


class PythonCapture(Capture):
    """Wraps the back end's `forward`, which runs inside the opaque op that compiled code calls."""

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return True  # The plugin turns off any graph that no other capture fits.

    def install(self, listener: CallListener) -> None:
        listeners = listeners_of(self._layer)
        listeners.append(listener)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            interested = [each for each in listeners if each.wants_call()]
            call = self._call(args, kwargs) if interested else None
            if call is None:
                return original(*args, **kwargs)
            for each in interested:
                each.on_inputs(call)  # Before the kernel, which may write to its inputs.
            result = original(*args, **kwargs)
            call.output = kwargs.get("output", result)
            for each in interested:
                each.on_output(call)
            return result

        self._wrap(forward)

    def _wrap(self, wrapper: Callable[..., Any]) -> None:
        wrap(self._layer.impl, "forward", wrapper)

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "_LiveCall | _LatentCall | None":
        """The call that has these arguments. None if it cannot be read."""
        return _LiveCall(self._layer, self._dtype, args)


class LatentCapture(PythonCapture):
    """Wraps all of MLA after the rotation: the absorbed weights, both kernels and their merge."""

    _layer: LatentView

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return vllm_config.model_config.use_mla  # The plugin turns off graphs that would skip it.

    def _wrap(self, wrapper: Callable[..., Any]) -> None:
        wrap(self._layer.module, "forward_impl", wrapper, "q", "k_c_normed", "k_pe", "kv_cache")

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_LatentCall | None":
        # A fused kernel that prepares the query leaves the other arguments unfinished.
        is_unfinished = kwargs.get("mqa_q_prepared") is not None
        return None if is_unfinished else _LatentCall(self._layer, args)


class _LiveCall:
    """A `KernelCall` over a back end's arguments.

    The call is made outside the guard, so it looks at its arguments only when asked.
    """

    output: Tensor

    def __init__(self, layer: DecoderAttention, dtype: torch.dtype, args: tuple[Any, ...]) -> None:
        self._layer = layer
        self._dtype = dtype
        self._args = args

    @property
    def num_tokens(self) -> int:
        return self._args[_QUERY].numel() // (self._layer.num_heads * self._layer.head_size)

    @property
    def has_keys(self) -> bool:
        return self._args[_KEY] is not None

    @property
    def has_float8_query(self) -> bool:
        return self._args[_QUERY].element_size() == 1

    @property
    def storage(self) -> Any:
        return self._args[_STORAGE]

    @property
    def metadata(self) -> Any:
        return self._args[_METADATA]

    def holds(self, tokens: slice) -> bool:
        return tokens.stop <= self.num_tokens

    def copy_query(self, tokens: slice, heads: slice) -> Tensor:
        layer = self._layer
        query = self._args[_QUERY].reshape(-1, layer.num_heads, layer.head_size)
        rows = query[tokens, heads]
        if self.has_float8_query:
            rows = dequantise(rows, layer._q_scale, layer.num_heads, heads).to(self._dtype)
        return to_host(rows)

    def copy_new_kv(self, tokens: slice, kv_heads: slice) -> KV | None:
        layer = self._layer
        key = self._args[_KEY]
        value = self._args[_VALUE]
        if key is None or value is None:
            return None
        key = key.reshape(-1, layer.num_kv_heads, layer.head_size)
        value = value.reshape(-1, layer.num_kv_heads, layer.head_size_v)
        return KV(to_host(key[tokens, kv_heads]), to_host(value[tokens, kv_heads]))

    def copy_output(self, tokens: slice, heads: slice) -> Tensor:
        output = self.output.reshape(-1, self._layer.num_heads, self._layer.head_size_v)
        return to_host(output[tokens, heads])


class _LatentCall:
    """A `KernelCall` over an MLA layer's arguments, which it also reads only when asked."""

    has_keys = True
    has_float8_query = False
    output: Tensor

    def __init__(self, layer: LatentView, args: tuple[Any, ...]) -> None:
        self._layer = layer
        self._args = args

    @property
    def num_tokens(self) -> int:
        return self._args[_MLA_LATENT].numel() // self._layer.rank

    @property
    def storage(self) -> Any:
        return self._args[_MLA_STORAGE]

    @property
    def metadata(self) -> Any:
        return self._args[_MLA_METADATA]

    def holds(self, tokens: slice) -> bool:
        return tokens.stop <= self.num_tokens

    def _copy(self, x: Tensor, num_heads: int, tokens: slice, heads: slice) -> Tensor:
        return to_host(x.reshape(self.num_tokens, num_heads, -1)[tokens, heads])

    def copy_query(self, tokens: slice, heads: slice) -> Tensor:
        return self._copy(self._args[_MLA_QUERY], self._layer.num_heads, tokens, heads)

    def copy_new_kv(self, tokens: slice, kv_heads: slice) -> KV:
        latent = self._copy(self._args[_MLA_LATENT], 1, tokens, slice(None))
        return KV(latent, self._copy(self._args[_MLA_ROTARY_KEY], 1, tokens, slice(None)))

    def copy_output(self, tokens: slice, heads: slice) -> Tensor:
        return self._copy(self.output, self._layer.num_heads, tokens, heads)
