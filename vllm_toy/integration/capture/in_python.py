"""Capture around the back end's `forward`, inside the opaque op that compiled code calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV, dequantise
from vllm_toy.integration.capture.base import CallListener, Capture, listeners_of
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention

# Places among the arguments of a back end's `forward`, which begin with the layer.
_QUERY, _KEY, _VALUE, _STORAGE, _METADATA = range(1, 6)


class _LiveCall:
    """It is made outside the guard, so it looks at its arguments only when asked."""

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


class PythonCapture(Capture):
    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return True  # The plugin turns off any graph that no other capture fits.

    def install(self, listener: CallListener) -> None:
        listeners = listeners_of(self._layer)
        listeners.append(listener)

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            interested = [each for each in listeners if each.wants_call()]
            if not interested:
                return original(*args, **kwargs)
            call = _LiveCall(self._layer, self._dtype, args)
            for each in interested:
                each.on_inputs(call)  # Before the kernel, which may write to its inputs.
            result = original(*args, **kwargs)
            call.output = kwargs.get("output", result)
            for each in interested:
                each.on_output(call)
            return result

        wrap(self._layer.impl, "forward", forward)
