"""Capture inside CUDA graphs, whichever of vLLM's runners and wrappers makes them.

A graph that is captured around a layer's kernel also gets the layer's gather. Since that happens
inside the opaque attention op, compiled code and its cache are as they were.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from vllm.forward_context import get_forward_context, override_forward_context

from vllm_toy.integration import coverage
from vllm_toy.integration.capture.base import Replays
from vllm_toy.integration.capture.gathered import Asker, GatheredLayer, _GraphCall
from vllm_toy.integration.capture.in_python import PythonCapture
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard, Worker
from vllm_toy.log import logger
from vllm_toy.ops.gather import copy_with_torch
from vllm_toy.text import printable

_CONTENTS = "_vllm_toy_contents"


class _Captured(NamedTuple):
    layer: GatheredLayer
    # A graph reads the tensors that it was captured with, so these are what its kernel sees.
    arguments: _GraphCall
    forward_context: Any


@dataclass
class _Contents:
    """The calls of attention in one graph."""

    owner: "_Graphs | None" = None
    layers: list[GatheredLayer] = field(default_factory=list)
    calls: list[_Captured] = field(default_factory=list)

    def add(self, owner: "_Graphs", call: _Captured) -> None:
        self.owner = owner
        self.calls.append(call)
        if call.layer not in self.layers:
            self.layers.append(call.layer)


# That of the graph which is being captured, if any.
_open: list[_Contents] = []


def _begin(original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    contents = _Contents()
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


class _Graphs:
    """The graphs of one worker."""

    def __init__(self) -> None:
        self._asker: Asker | None = None  # Until the end of warm-up.

    def follow(self, guard: Guard) -> None:
        self._asker = Asker(guard)
        self._guarded_tell = guard(_tell_replayed)

    def replay(self, run: Callable[[], None], contents: _Contents) -> None:
        wanted = set() if self._asker is None else self._asker.wanted(contents.layers)
        run()
        if wanted:
            self._guarded_tell([call for call in contents.calls if call.layer in wanted])

    def tap(self, gathered: GatheredLayer) -> None:
        gather = gathered.gather

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # Warm-up gathers too, so that no kernel is compiled while a graph is captured.
            if not _open and self._asker is not None:
                return original(*args, **kwargs)
            _, query, key, value, _, metadata = args[:6]
            is_kept = not (_open and gathered in _open[0].layers)
            is_kept = is_kept and _takes(gathered, lambda: gather.take_inputs(query, key, value))
            result = original(*args, **kwargs)
            output = kwargs.get("output", result)
            is_kept = is_kept and _takes(gathered, lambda: gather.take_output(output))
            if _open:
                arguments = _GraphCall(
                    num_tokens=len(query),
                    has_keys=key is not None and value is not None,
                    has_float8_query=query.element_size() == 1,
                    metadata=metadata,
                    is_kept=is_kept,
                )
                _open[0].add(self, _Captured(gathered, arguments, get_forward_context()))
            return result

        wrap(gathered.layer.impl, "forward", forward)


def _takes(gathered: GatheredLayer, take: Callable[[], None]) -> bool:
    """Whether `take` works, if need be without Triton."""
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
        return _takes(gathered, take)
    return True


def _tell_replayed(calls: Sequence[_Captured]) -> None:
    for call in calls:
        with override_forward_context(call.forward_context):  # It has the slot mapping.
            call.layer.tell(call.arguments)


class CudaGraphCapture(PythonCapture):
    """Steps that run outside a graph, as most prefill does, are still captured in Python."""

    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return coverage.graphs_hold_attention(vllm_config.compilation_config)

    @classmethod
    def prepare(cls, worker: Worker, layers: Sequence[DecoderAttention], room: int) -> Replays:
        from vllm_toy.ops.triton_gather import copy_with_triton

        graphs = _Graphs()
        dtype = worker.vllm_config.model_config.dtype
        device = next(worker.get_model().parameters()).device
        wrap(torch.cuda.CUDAGraph, "capture_begin", _begin, "self")
        wrap(torch.cuda.CUDAGraph, "capture_end", _end, "self")
        wrap(torch.cuda.CUDAGraph, "replay", _replay, "self")
        for layer in layers:
            graphs.tap(GatheredLayer(layer, room, dtype, device, copy_with_triton))
        return graphs
