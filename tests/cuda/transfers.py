"""Notes which of the plugin's files move tensors between devices."""

import inspect
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

import vllm_toy

_SOURCE = Path(vllm_toy.__file__).parent


def _caller():
    """The file that made the call which the modes are passing along."""
    frame = inspect.currentframe().f_back
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return Path(frame.f_code.co_filename)


class Transfers(TorchFunctionMode):
    def __init__(self):
        self.files = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        targets = (*args[1:], *kwargs.values())
        names_a_device = any(isinstance(target, str | torch.device) for target in targets)
        is_move = function in (torch.Tensor.cpu, torch.Tensor.cuda)
        if is_move or (function is torch.Tensor.to and names_a_device):
            caller = _caller()
            if caller.is_relative_to(_SOURCE):
                self.files.add(str(caller.relative_to(_SOURCE)))
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            with self:  # The decoder's taps are inside vLLM's opaque op.
                return redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)
