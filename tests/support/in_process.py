"""Engines in the tests' own process, which start in a fraction of a second once vLLM is loaded."""

import contextlib
import gc
import json
from pathlib import Path

import pytest

from tests.support.engines import offline
from vllm_toy.ops import cpu


def load_model_class(folder):
    """Otherwise vLLM inspects each new architecture in a subprocess, which imports all again."""
    from vllm import ModelRegistry

    if not Path(folder).is_dir():  # A model on the hub.
        return
    config = Path(folder) / "config.json"
    if config.exists():
        (architecture,) = json.loads(config.read_text())["architectures"]
    else:
        architecture = "PixtralForConditionalGeneration"
    if entry := ModelRegistry.models.get(architecture):
        ModelRegistry.register_model(architecture, entry.load_model_cls())


@contextlib.contextmanager
def in_process(folder, toy=None, **options):
    """As `offline`, for one rank. One at a time."""
    from vllm_toy.host.worker import HostWorker

    bases = HostWorker.__bases__
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        for name in ("rotate", "attend"):  # The probe wraps them for good.
            patch.setattr(cpu, name, getattr(cpu, name))
        load_model_class(folder)
        gc.freeze()  # vLLM collects seven times as it starts, which is nearly all of the time.
        try:
            with offline(folder, toy, **options) as llm:
                yield llm
        finally:
            gc.unfreeze()
            HostWorker.__bases__ = bases  # vLLM has added this engine's extension.
