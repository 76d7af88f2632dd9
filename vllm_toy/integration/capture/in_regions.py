"""Capture inside vllm-gaudi's compiled regions.

There, attention is no opaque op: the compiler traces the tap, so it holds only tensor ops and
assignments, and is the same for every layer and every step.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vllm_toy.integration.capture.base import CallListener, Capture, Replays, listeners_of
from vllm_toy.integration.capture.gathered import Asker, GatheredLayer, _GraphCall
from vllm_toy.integration.graphs import has_gaudi_graphs
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import DecoderAttention, Guard, Worker
from vllm_toy.ops.gather import copy_with_torch


class _RegionTap:
    def __init__(self, gathered: GatheredLayer) -> None:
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


class _Regions:
    """The compiled regions of one worker."""

    def __init__(self, taps: Sequence[_RegionTap]) -> None:
        self._taps = taps
        self._layers = [tap.gathered for tap in taps]
        self._asker: Asker | None = None  # Until the end of warm-up.

    def follow(self, guard: Guard) -> None:
        self._asker = Asker(guard)
        self._guarded_tell = guard(_tell_regions)

    def install(self, model: Any) -> None:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            wanted = set() if self._asker is None else self._asker.wanted(self._layers)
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
    @classmethod
    def fits(cls, vllm_config: Any) -> bool:
        return has_gaudi_graphs(vllm_config)

    @classmethod
    def prepare(cls, worker: Worker, layers: Sequence[DecoderAttention], room: int) -> Replays:
        dtype = worker.vllm_config.model_config.dtype
        device = next(worker.get_model().parameters()).device
        gathered = [GatheredLayer(layer, room, dtype, device, copy_with_torch) for layer in layers]
        regions = _Regions([_RegionTap(layer) for layer in gathered])
        regions.install(worker.model_runner.model)
        return regions

    def install(self, listener: CallListener) -> None:
        listeners_of(self._layer).append(listener)
