"""Runs the HPU back end on CPU tensors, under the stand-in and a guard."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_toy.ops import hpu
from vllm_toy.ops.interface import BACKENDS

STANDIN = Path(__file__).parents[1] / "beds" / "gaudi"


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            raise RuntimeError(f"{op} reads values from the device")
        result = op(*args, **kwargs or {})
        for x in tree_leaves((args, kwargs, result)):
            if isinstance(x, torch.Tensor) and (x.is_complex() or x.dtype == torch.float64):
                raise RuntimeError(f"{op} touches {x.dtype}, which an HPU lacks")
        return result


class _HostReads(TorchFunctionMode):
    """On CPU tensors, these never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "item"):
            raise RuntimeError(f"{function.__name__} reads values from the device")
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def guard():
    with _HostReads(), _Dispatch():
        yield


@contextlib.contextmanager
def standin():
    """Yields the stand-in's kernels module."""
    with (
        mock.patch.object(sys, "path", [str(STANDIN), *sys.path]),
        mock.patch.dict(BACKENDS, cpu=hpu),
    ):
        from habana_frameworks.torch.hpex import kernels

        kernels.calls.clear()
        try:
            yield kernels
        finally:
            for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
                del sys.modules[name]
