"""CUDA graphs. Capture records torch's ops and Triton's launches, and replay runs only those.

As on a GPU, they run on the very buffers that they were captured with, and every Python number
keeps the value that it had then.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

_capturing = []


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _run_into(outputs, function, args, kwargs):
    for output, fresh in zip(outputs, _tensors(function(*args, **kwargs)), strict=True):
        if output.shape != fresh.shape:
            raise RuntimeError(f"A graph cannot hold {function}, whose shape depends on values.")
        if _memory(output) != _memory(fresh):
            output.copy_(fresh)


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # These are Python inside, which a graph leaves out.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        outputs = _tensors(result)
        inputs = set(map(_memory, _tensors(args, kwargs)))
        computes = any(_memory(output) not in inputs for output in outputs)
        allocates = "empty" in op.__name__
        if op._schema.is_mutable or (computes and not allocates):
            self.steps.append(functools.partial(_run_into, outputs, op, args, kwargs))
        return result


def one_launch(kernel):
    """For a kernel that the bed writes in Python: a graph runs all of it again."""

    @functools.wraps(kernel)
    def launch(*args, **kwargs):
        if not _capturing:
            return kernel(*args, **kwargs)
        with _disable_current_modes():
            result = kernel(*args, **kwargs)
        _capturing[-1].append(functools.partial(_run_into, _tensors(result), kernel, args, kwargs))
        return result

    return launch


class CUDAGraph:
    replays = 0  # Of all graphs.

    def __init__(self, keep_graph=False):
        self.steps = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        _capturing.append(self.steps)
        self._recorder = _Recorder(self.steps).__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        _capturing.pop()

    @torch.inference_mode()
    def replay(self):
        CUDAGraph.replays += 1
        for step in self.steps:
            step()

    def reset(self):
        self.steps = []


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()


def _record_launches():
    run = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if _capturing:
            _capturing[-1].append(functools.partial(run, executor, *args, **kwargs))
        else:
            run(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch


def install() -> None:
    _record_launches()
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph=graph,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: bool(_capturing),
    )
