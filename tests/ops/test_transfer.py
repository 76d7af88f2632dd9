import torch
from torch.overrides import TorchFunctionMode

from vllm_toy.ops.portable import to_device


class Noted(TorchFunctionMode):
    """Notes pinning and copying, and does neither."""

    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.Tensor.pin_memory, torch.Tensor.to):
            return function(*args, **kwargs or {})
        self.calls.append((function.__name__, kwargs or {}))
        return args[0]


def test_a_copy_to_cuda_starts_from_pinned_memory_and_does_not_block(monkeypatch):
    # vLLM's CPU worker replaces it for good, if an earlier test had an engine in this process.
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch._C.TensorBase.pin_memory)
    with Noted() as noted:
        to_device(torch.ones(2), torch.device("cuda"))
    assert noted.calls == [("pin_memory", {}), ("to", {"non_blocking": True})]
