"""Faults that exist only in captured graphs. Each is a context manager of an attention layer.

They change a launch that the bed has recorded, so no step that runs Python ever meets them.
"""

import contextlib
import gc
from unittest import mock

import torch
from vllm.model_executor.models.utils import extract_layer_index


def _launches(layer):
    """The arguments of the layer's attention kernel, in each graph."""
    depth = extract_layer_index(layer.layer_name)
    graphs = [x for x in gc.get_objects() if type(x) is torch.cuda.CUDAGraph]
    kernels = [[x.keywords for x in graph.steps if "query_ptr" in x.keywords] for graph in graphs]
    return [launches[depth] for launches in kernels]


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
