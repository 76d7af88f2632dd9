"""Captures attention calls that run inside CUDA graphs or vllm-gaudi's compiled regions.

A graph skips Python, so it gathers a few tokens' rows into fixed buffers. Listeners choose those
tokens before the graph runs, and read them afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context

from vllm_toy.integration.caches import KV, dequantise
from vllm_toy.integration.capture.base import CallListener, Capture, Replays, listeners_of
from vllm_toy.integration.capture.in_python import PythonCapture
from vllm_toy.integration.copies import to_host
from vllm_toy.integration.graphs import graphs_hold_attention, has_gaudi_graphs
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard, Worker
from vllm_toy.integration.worker import device_of
from vllm_toy.log import logger
from vllm_toy.ops.gather import CopyRows, Gather, Widths, copy_with_torch
from vllm_toy.text import printable

_CONTENTS = "_vllm_toy_contents"


class _GraphCall(NamedTuple):
    """What Python knows of a call that a graph makes."""

    num_tokens: int
    has_keys: bool
    has_float8_query: bool
    metadata: Any
    is_kept: bool = True  # The buffers keep only one of a layer's calls in a graph.


class _GatheredCall:
    """A `KernelCall` that reads the buffers which a graph has filled."""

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


class _GatheredLayer:
    """One attention layer, its buffers and its listeners."""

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
        """Select the listeners' tokens before the graph runs. Return whether anybody listens."""
        interested = [each for each in self._listeners if each.wants_call()]
        if not interested:
            return False
        wanted = sorted((each.wanted_tokens() for each in interested), key=_total)
        self.gather.select(tokens for runs in wanted for tokens in runs)
        self._interested = interested
        return True

    def tell(self, arguments: _GraphCall) -> None:
        call = _GatheredCall(self.layer, self.gather, arguments)
        for each in self._interested:
            each.on_inputs(call)
        for each in self._interested:
            each.on_output(call)


def _total(runs: Sequence[slice]) -> int:
    return sum(tokens.stop - tokens.start for tokens in runs)


class _GraphReplays:
    """The graphs of one worker. Listeners are asked before a graph runs, and told afterwards."""

    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        self._is_following = False  # Until the end of warm-up.

    def follow(self, guard: Guard) -> None:
        self._guarded_ask = guard(_ask_listeners)
        self._guarded_tell = guard(self._tell)
        self._is_following = True

    def _wanted(self, layers: Sequence[_GatheredLayer]) -> set[_GatheredLayer]:
        """The layers that somebody listens to. Outside real steps there are none."""
        found: set[_GatheredLayer] = set()
        if self._is_following:
            self._guarded_ask(layers, found)
        return found


def _ask_listeners(layers: Sequence[_GatheredLayer], found: set[_GatheredLayer]) -> str:
    found.update(layer for layer in layers if layer.ask())
    return "history"  # The account that pays.


class _CapturedCall(NamedTuple):
    layer: _GatheredLayer
    # A graph reads the tensors that it was captured with, so these are what its kernel sees.
    arguments: _GraphCall
    forward_context: Any


@dataclass
class _GraphContents:
    """The calls of attention in one graph."""

    owner: "_CudaGraphs | None" = None
    layers: list[_GatheredLayer] = field(default_factory=list)
    calls: list[_CapturedCall] = field(default_factory=list)

    def add(self, owner: "_CudaGraphs", call: _CapturedCall) -> None:
        self.owner = owner
        self.calls.append(call)
        if call.layer not in self.layers:
            self.layers.append(call.layer)


# The contents of the graph that is being captured, if any.
_open: list[_GraphContents] = []


def _begin(original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    contents = _GraphContents()
    setattr(graph, _CONTENTS, contents)
    _open[:] = [contents]


def _end(original: Callable[..., None], graph: Any) -> None:
    _open.clear()
    original(graph)


def _replay(original: Callable[..., None], graph: Any) -> None:
    contents = getattr(graph, _CONTENTS, None)
    if contents is None or contents.owner is None:
        original(graph)
    else:
        contents.owner.replay(lambda: original(graph), contents)


class _CudaGraphs(_GraphReplays):
    def __init__(self) -> None:
        super().__init__(_tell_replayed)

    def replay(self, run: Callable[[], None], contents: _GraphContents) -> None:
        wanted = self._wanted(contents.layers)
        run()
        if wanted:
            self._guarded_tell([call for call in contents.calls if call.layer in wanted])

    def tap(self, gathered: _GatheredLayer) -> None:
        """Make every graph that is captured around the layer's kernel gather its rows too."""
        gather = gathered.gather

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # Warm-up gathers too, so that no kernel is compiled while a graph is captured.
            if not _open and self._is_following:
                return original(*args, **kwargs)
            _, query, key, value, _, metadata = args[:6]
            is_kept = not (_open and gathered in _open[0].layers)
            is_kept = is_kept and _try_gather(
                gathered, lambda: gather.take_inputs(query, key, value)
            )
            result = original(*args, **kwargs)
            output = kwargs.get("output", result)
            is_kept = is_kept and _try_gather(gathered, lambda: gather.take_output(output))
            if _open:
                arguments = _GraphCall(
                    num_tokens=len(query),
                    has_keys=key is not None and value is not None,
                    has_float8_query=query.element_size() == 1,
                    metadata=metadata,
                    is_kept=is_kept,
                )
                _open[0].add(self, _CapturedCall(gathered, arguments, get_forward_context()))
            return result

        wrap(gathered.layer.impl, "forward", forward)


def _try_gather(gathered: _GatheredLayer, take: Callable[[], None]) -> bool:
    """Run `take`, if need be again without Triton. Return whether it worked."""
    try:
        take()
    except Exception as error:
        name = gathered.layer.layer_name
        reason = printable(f"{type(error).__name__}: {error}")
        if gathered.gather.copy is copy_with_torch:
            logger.error("Shadow mode cannot check %s inside a graph. %s", name, reason)
            return False
        logger.warning("Shadow mode gathers from %s slowly, without Triton. %s", name, reason)
        gathered.gather.copy = copy_with_torch
        return _try_gather(gathered, take)
    return True


def _tell_replayed(calls: Sequence[_CapturedCall]) -> None:
    for call in calls:
        with override_forward_context(call.forward_context):  # It has the slot mapping.
            call.layer.tell(call.arguments)


class CudaGraphCapture(PythonCapture):
    """Captures inside CUDA graphs, whichever of vLLM's runners and wrappers makes them.

    The gather runs inside the opaque attention op, so compiled code and its cache are unchanged.
    Steps outside a graph, as most prefill is, are still captured in Python.
    """

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return graphs_hold_attention(vllm_config.compilation_config)

    @classmethod
    def prepare(cls, worker: Worker, layers: Sequence[DecoderAttention], room: int) -> Replays:
        from vllm_toy.ops.triton_kernels import copy_with_triton

        graphs = _CudaGraphs()
        dtype = worker.vllm_config.model_config.dtype
        device = device_of(worker)
        wrap(torch.cuda.CUDAGraph, "capture_begin", _begin, "self")
        wrap(torch.cuda.CUDAGraph, "capture_end", _end, "self")
        wrap(torch.cuda.CUDAGraph, "replay", _replay, "self")
        for layer in layers:
            graphs.tap(_GatheredLayer(layer, room, dtype, device, copy_with_triton))
        return graphs


class _RegionTap:
    """Gathers one layer's rows inside a compiled region.

    Attention is no opaque op there, so the compiler traces the wrapper. It holds only tensor ops
    and assignments, and is the same for every layer and every step.
    """

    def __init__(self, gathered: _GatheredLayer) -> None:
        self.gathered = gathered
        self.metadata: Any = None  # Still None after the model's call, if that left the layer out.
        self.has_keys = False
        self.has_float8_query = False

    def install(self) -> None:
        def forward(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            _, query, key, value, _, metadata = args[:6]
            # Compiled code repeats these assignments after every run.
            self.metadata = metadata
            self.has_keys = key is not None and value is not None
            self.has_float8_query = query.element_size() == 1
            self.gathered.gather.take_inputs(query, key, value)
            output = original(*args, **kwargs)
            self.gathered.gather.take_output(output)
            return output

        wrap(self.gathered.layer.impl, "forward", forward)


class _Regions(_GraphReplays):
    def __init__(self, taps: Sequence[_RegionTap]) -> None:
        super().__init__(_tell_regions)
        self._taps = taps
        self._layers = [tap.gathered for tap in taps]

    def install(self, model: Any) -> None:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            wanted = self._wanted(self._layers)
            if not wanted:
                return original(*args, **kwargs)
            taps = [tap for tap in self._taps if tap.gathered in wanted]
            for tap in taps:
                tap.metadata = None
            result = original(*args, **kwargs)
            self._guarded_tell(taps, kwargs)
            return result

        for tap in self._taps:
            tap.install()
        # The runner's own wrapper comes later, and so places the requests before this one runs.
        wrap(model, "forward", forward)


def _tell_regions(taps: Sequence[_RegionTap], inputs: dict[str, Any]) -> None:
    num_tokens = inputs["input_ids"].numel()
    for tap in taps:
        if tap.metadata is not None:
            arguments = _GraphCall(num_tokens, tap.has_keys, tap.has_float8_query, tap.metadata)
            tap.gathered.tell(arguments)


class RegionCapture(Capture):
    """Captures inside vllm-gaudi's compiled regions."""

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return has_gaudi_graphs(vllm_config)

    @classmethod
    def prepare(cls, worker: Worker, layers: Sequence[DecoderAttention], room: int) -> Replays:
        dtype = worker.vllm_config.model_config.dtype
        device = device_of(worker)
        gathered = [_GatheredLayer(layer, room, dtype, device, copy_with_torch) for layer in layers]
        regions = _Regions([_RegionTap(layer) for layer in gathered])
        regions.install(worker.model_runner.model)
        return regions

    def install(self, listener: CallListener) -> None:
        listeners_of(self._layer).append(listener)
