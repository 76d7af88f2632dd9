"""Faults that exist only in captured graphs. Each is a context manager of an attention layer.

They change a launch that the bed has recorded, so no step that runs Python ever meets them.
"""

import contextlib
import gc
from unittest import mock

import torch


def _launches(layer):
    """The arguments of the layer's attention kernel, in each graph."""
    cache = layer.kv_cache.data_ptr()
    graphs = [x for x in gc.get_objects() if type(x) is torch.cuda.CUDAGraph]
    launches = [step.keywords for graph in graphs for step in graph.steps]
    return [x for x in launches if "query_ptr" in x and x["key_cache_ptr"].data_ptr() == cache]


def _argument(name, change):
    @contextlib.contextmanager
    def plant(layer):
        gc.unfreeze()  # vLLM hides what it has built from the collector.
        launches = _launches(layer)
        assert launches
        with contextlib.ExitStack() as stack:
            for launch in launches:
                stack.enter_context(mock.patch.dict(launch, {name: change(launch[name])}))
            yield

    return plant


scale = _argument("scale", lambda scale: scale * 1.5)
# The graph reads a buffer that the runner no longer fills.
stale_block_table = _argument("block_tables_ptr", torch.zeros_like)
