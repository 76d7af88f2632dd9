"""Copies from the device that do not wait for it."""

from collections.abc import Callable

import torch
from torch import Tensor


def to_host(x: Tensor) -> Tensor:
    """Copy to the CPU in the same dtype. A device's copy may be read only after a later `fence`."""
    is_queued = x.is_cuda or x.device.type == "hpu"
    return x.detach().to(
        "cpu", non_blocking=is_queued, copy=True, memory_format=torch.contiguous_format
    )


def fence(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the copies made so far."""
    if device.type == "hpu":
        on_gaudi = torch.get_device_module(device).Event()
        on_gaudi.record()
        return on_gaudi.synchronize
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize
