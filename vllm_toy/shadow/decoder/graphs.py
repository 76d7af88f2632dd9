"""Keeps the decoder's taps inside graphs."""

from vllm_toy.integration.protocols import Worker
from vllm_toy.settings import Settings
from vllm_toy.shadow.tap import Context


def prepare_graphs(worker: Worker, settings: Settings) -> None:
    """Call once the model has loaded, and before anything is compiled or captured."""


def follow_graphs(worker: Worker, context: Context) -> None:
    """Call once the runner follows calls. From then on, listeners hear of replays."""
