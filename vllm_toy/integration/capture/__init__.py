"""How the sampled rows of a decoder layer's call leave the device."""

from typing import Any

from vllm.model_executor.layers.attention import Attention

from vllm_toy.integration import attention, coverage, graphs
from vllm_toy.integration.capture.base import CallListener, Capture, KernelCall, Replays
from vllm_toy.integration.capture.in_graphs import CudaGraphCapture, RegionCapture
from vllm_toy.integration.capture.in_python import PythonCapture
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import expose
from vllm_toy.log import logger

__all__ = [
    "CAPTURES",
    "CallListener",
    "Capture",
    "KernelCall",
    "Replays",
    "capture_for",
    "prepare_graphs",
    "room_in_graphs",
]

# The first that fits is used, and the last fits every engine.
CAPTURES: list[type[Capture]] = [RegionCapture, CudaGraphCapture, PythonCapture]
_ROOM = "vllm_toy_room_in_graphs"


def capture_for(vllm_config: Any) -> type[Capture]:
    return next(capture for capture in CAPTURES if capture.fits(vllm_config))


def prepare_graphs(worker: Worker, keeps_all: bool) -> Replays | None:
    """Keep the decoder's taps inside graphs. Call after loading, and before any compilation."""
    config = worker.vllm_config
    if not graphs.hides_attention(config) or coverage.why_decoder_unchecked(config):
        return None
    layers = [
        layer
        for layer in attention.decoder_layers(config).values()
        if isinstance(layer, Attention) and attention.why_unchecked(layer) is None
    ]
    room = graphs.room(config, keeps_all)
    replays = capture_for(config).prepare(worker, layers, room)
    expose(worker, _ROOM, room)
    logger.info("vllm_toy captures inside graphs, up to %d tokens of a call.", room)
    return replays


def room_in_graphs(worker: Worker) -> int:
    """How many tokens of a call this worker's graphs keep. It is 0 without `prepare_graphs`."""
    return getattr(worker, _ROOM, 0)
