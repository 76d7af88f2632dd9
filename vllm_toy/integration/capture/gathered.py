"""Calls that run inside a graph: listeners choose their tokens before, and read them after."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_toy.integration.caches.base import KV, dequantise
from vllm_toy.integration.capture.base import CallListener, listeners_of
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.protocols import DecoderAttention, Guard
from vllm_toy.ops.gather import CopyRows, Gather, Widths


class _GraphCall(NamedTuple):
    """What Python knows of a call that a graph makes."""

    num_tokens: int
    has_keys: bool
    has_float8_query: bool
    metadata: Any
    is_kept: bool = True  # The buffers keep only one of a layer's calls in a graph.


class _GatheredCall:
    def __init__(self, layer: Any, gather: Gather, arguments: _GraphCall) -> None:
        self._layer = layer
        self._gather = gather
        self.num_tokens = arguments.num_tokens
        self.has_keys = arguments.has_keys
        self.has_float8_query = arguments.has_float8_query
        self.metadata = arguments.metadata
        self.storage = layer.kv_cache  # As it is now: a cache may grow after the capture.
        self._is_kept = arguments.is_kept

    def holds(self, tokens: slice) -> bool:
        is_in_call = self._is_kept and tokens.stop <= self.num_tokens
        return is_in_call and self._gather.rows(tokens) is not None

    def _kept(self, buffer: Tensor, tokens: slice, num_heads: int, heads: slice) -> Tensor:
        if not self.holds(tokens):
            raise IndexError(f"the graph did not keep tokens {tokens.start}:{tokens.stop}")
        return buffer[self._gather.rows(tokens)].unflatten(1, (num_heads, -1))[:, heads]

    def copy_query(self, tokens: slice, heads: slice) -> Tensor:
        layer = self._layer
        rows = self._kept(self._gather.query, tokens, layer.num_heads, heads)
        if self.has_float8_query:  # The buffer holds its values exactly, but unscaled.
            rows = dequantise(rows, layer._q_scale, layer.num_heads, heads).to(rows.dtype)
        return to_host(rows)

    def copy_new_kv(self, tokens: slice, kv_heads: slice) -> KV | None:
        if not self.has_keys:
            return None
        key = self._kept(self._gather.key, tokens, self._layer.num_kv_heads, kv_heads)
        value = self._kept(self._gather.value, tokens, self._layer.num_kv_heads, kv_heads)
        return KV(to_host(key), to_host(value))

    def copy_output(self, tokens: slice, heads: slice) -> Tensor:
        return to_host(self._kept(self._gather.output, tokens, self._layer.num_heads, heads))


class GatheredLayer:
    """A layer, its buffers and its listeners."""

    def __init__(
        self,
        layer: DecoderAttention,
        room: int,
        dtype: torch.dtype,
        device: torch.device,
        copy: CopyRows,
    ) -> None:
        widths = Widths(
            query=layer.num_heads * layer.head_size,
            key=layer.num_kv_heads * layer.head_size,
            value=layer.num_kv_heads * layer.head_size_v,
            output=layer.num_heads * layer.head_size_v,
        )
        self.layer = layer
        self.gather = Gather(room, widths, dtype, device, copy)
        self._listeners = listeners_of(layer)
        self._interested: list[CallListener] = []

    def ask(self) -> bool:
        """Before the graph runs. Return whether anybody listens."""
        interested = [each for each in self._listeners if each.wants_call()]
        if not interested:
            return False
        wishes = sorted((each.wanted_tokens() for each in interested), key=_total)
        self.gather.select(tokens for wish in wishes for tokens in wish)
        self._interested = interested
        return True

    def tell(self, arguments: _GraphCall) -> None:
        call = _GatheredCall(self.layer, self.gather, arguments)
        for each in self._interested:
            each.on_inputs(call)
        for each in self._interested:
            each.on_output(call)


def _total(wish: Sequence[slice]) -> int:
    return sum(tokens.stop - tokens.start for tokens in wish)


class Asker:
    """Finds the layers that somebody listens to. Outside real steps there are none."""

    def __init__(self, guard: Guard) -> None:
        self._ask = guard(self._fill)

    def wanted(self, layers: Sequence[GatheredLayer]) -> set[GatheredLayer]:
        found: set[GatheredLayer] = set()
        self._ask(layers, found)
        return found

    @staticmethod
    def _fill(layers: Sequence[GatheredLayer], found: set[GatheredLayer]) -> str:
        found.update(layer for layer in layers if layer.ask())
        return "history"  # The account that pays.
