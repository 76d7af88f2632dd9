"""The interface between a way to capture attention calls and those who listen to them."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.patching import undone_by
from vllm_toy.integration.protocols import DecoderAttention, Guard, Worker

_LISTENERS = "_vllm_toy_listeners"


class KernelCall(Protocol):
    """One call of a layer's kernel. Slices count its flattened tokens and this rank's heads.

    Copies are `[tokens, heads, D]` on the host, and may be read only after a later `fence`.
    """

    @property
    def num_tokens(self) -> int: ...

    @property
    def has_keys(self) -> bool:
        """False if a fused kernel has written K and V to the cache, and passes none."""

    @property
    def has_float8_query(self) -> bool: ...

    @property
    def storage(self) -> Any:
        """The layer's KV cache, for a `Cache` to read."""

    @property
    def metadata(self) -> Any:
        """The back end's attention metadata, for a `Runner` to read."""

    def holds(self, tokens: slice) -> bool:
        """Whether these tokens can be copied. A graph keeps only wanted ones that fit."""

    def copy_query(self, tokens: slice, heads: slice) -> Tensor: ...

    def copy_new_kv(self, tokens: slice, kv_heads: slice) -> KV | None: ...

    def copy_output(self, tokens: slice, heads: slice) -> Tensor: ...


class CallListener(Protocol):
    """Hears of one layer's calls. Its methods run on the serving thread, and must not raise.

    Under a graph, `on_inputs` and `on_output` both come after the replay.
    """

    def wants_call(self) -> bool:
        """Whether to hear of the coming call. If not, no other method is called for it."""

    def wanted_tokens(self) -> list[slice]:
        """The flattened tokens of the coming call that will be copied, the most needed first.

        Asked only before a graph runs. Each slice is kept whole or not at all.
        """

    def on_inputs(self, call: KernelCall) -> None:
        """Called when the query and the new K and V can be copied, as the kernel gets them."""

    def on_output(self, call: KernelCall) -> None:
        """Called when the output can be copied, and the cache holds what the call wrote."""


def listeners_of(layer: DecoderAttention) -> list[CallListener]:
    """The layer's listeners. Every capture of the layer shares this one list."""
    return vars(layer.impl).setdefault(_LISTENERS, [])


class Replays(Protocol):
    """The graphs of one worker."""

    def follow(self, guard: Guard) -> None:
        """From now on, tell listeners of the calls that graphs make."""


class Capture(abc.ABC):
    """Captures the calls of one layer, whose activations are in `dtype`."""

    def __init__(self, layer: DecoderAttention, dtype: torch.dtype) -> None:
        self._layer = layer
        self._dtype = dtype

    @classmethod
    @abc.abstractmethod
    def fits(cls, vllm_config: Any) -> bool:
        """Whether this capture works in an engine with this configuration."""

    @classmethod
    def prepare(
        cls, worker: Worker, layers: Sequence[DecoderAttention], room: int
    ) -> Replays | None:
        """Make graphs that skip Python keep `room` tokens of each call. Call before warm-up."""
        return None

    @abc.abstractmethod
    def install(self, listener: CallListener) -> None:
        """From now on, tell `listener` of the layer's calls. A layer may have several."""

    def install_until(self, undo: contextlib.ExitStack, listener: CallListener) -> None:
        """As `install`, until `undo` closes."""
        listeners = listeners_of(self._layer)
        # One wrapper tells all listeners, so one that is there already has to stay.
        with contextlib.nullcontext() if listeners else undone_by(undo):
            self.install(listener)
        undo.callback(listeners.remove, listener)
