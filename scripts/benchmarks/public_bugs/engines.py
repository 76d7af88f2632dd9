"""Starts a `Setup`'s engine in this process."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from scripts.benchmarks.public_bugs.case import Bed, Setup
from scripts.benchmarks.public_bugs.checkpoints import folder_of
from tests.support.engines import offline
from tests.support.in_process import in_process, load_model_class

# The batch's width and the chunks' size stay vLLM's own for the platform.
DEFAULT_FLAGS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": None,
    "max_num_seqs": None,
    "worker_extension_cls": "",
}


@contextlib.contextmanager
def started(setup: Setup) -> Iterator[Any]:
    model = folder_of(setup.checkpoint)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, setup.environment):
        flags = _with_folders(DEFAULT_FLAGS | dict(setup.flags), str(model), scratch)
        # Full graphs show their kernels only if they were built with taps.
        has_graphs = setup.bed == Bed.CUDA and not flags["enforce_eager"]
        if setup.bed == Bed.CUDA and not has_graphs:  # The bed runs it far faster than Triton.
            flags.setdefault("attention_backend", "FLEX_ATTENTION")
        toy = {"replace": False, "capture": True} if has_graphs else None
        start = in_process if setup.bed == Bed.HOST else _on_a_bed
        with start(model, toy, **flags) as llm:
            yield llm


@contextlib.contextmanager
def _on_a_bed(model: Path, toy: Any, **flags: Any) -> Iterator[Any]:
    if "cuda_bed" in sys.modules:  # The interpreter runs each segment of a decode's keys in turn.
        from vllm.v1.attention.backends import triton_attn

        triton_attn.NUM_PAR_SOFTMAX_SEGMENTS = 2
    load_model_class(model)
    gc.freeze()  # As `in_process` does, for a quick start.
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        offline(model, toy, **flags) as llm,
    ):
        yield llm


def forget(llm: Any) -> None:
    """Empty the caches, in which one run would leave its results for the next."""
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()


def _with_folders(value: Any, model: str, scratch: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_folders(each, model, scratch) for name, each in value.items()}
    if isinstance(value, str):
        return value.replace("{model}", model).replace("{scratch}", scratch)
    return value
