"""Puts tensors meant for the device, or for pinned memory, into ordinary memory."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

_pinned_storages = weakref.WeakSet()


def _is_pinned(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _pinned_storages


def _as_pinned(tensor: Tensor) -> Tensor:
    _pinned_storages.add(tensor.untyped_storage())
    return tensor


def _pin_memory(tensor: Tensor) -> Tensor:
    return tensor if _is_pinned(tensor) else _as_pinned(tensor.clone())


def _names_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.device and args and _names_cuda(args[0]):
            return torch.device("cpu")
        if _names_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if function is Tensor.to:
            args = ["cpu" if _names_cuda(value) else value for value in args]
            # A transfer leaves its source free for reuse, so the two must not share memory.
            if kwargs.get("non_blocking"):
                kwargs["copy"] = True
        if kwargs.pop("pin_memory", False):
            return _as_pinned(function(*args, **kwargs))
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            with self:  # vLLM's opaque ops are Python inside, and would run without this mode.
                return redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)


def install() -> None:
    """The mode holds in the calling thread, which is the one that runs the model."""
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.pin_memory = _pin_memory
    _OnTheHost().__enter__()
