"""Keeps the decoder's taps inside graphs."""

from vllm.model_executor.layers.attention import Attention

from vllm_toy.integration import attention, coverage, graphs
from vllm_toy.integration.capture import Replays, capture_for
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import expose
from vllm_toy.log import logger
from vllm_toy.settings import Settings
from vllm_toy.shadow.tap import Context

_REPLAYS = "vllm_toy_replays"


def prepare_graphs(worker: Worker, settings: Settings) -> None:
    """Call once the model has loaded, and before anything is compiled or captured."""
    config = worker.vllm_config
    if not settings.shadow_graphs or coverage.why_decoder_unchecked(config):
        return
    layers = [
        layer
        for layer in attention.decoder_layers(config).values()
        if isinstance(layer, Attention) and attention.why_unchecked(layer) is None
    ]
    room = graphs.room(config, keeps_all=settings.shadow_budget == "all")
    replays = capture_for(config).prepare(worker, layers, room)
    if replays is not None:
        logger.info("Shadow mode captures inside graphs, up to %d tokens of a call.", room)
        expose(worker, _REPLAYS, replays)


def follow_graphs(worker: Worker, context: Context) -> None:
    """Call once the runner follows calls. From then on, listeners hear of replays."""
    replays: Replays | None = getattr(worker, _REPLAYS, None)
    if replays is not None:
        replays.follow(context.guard)
