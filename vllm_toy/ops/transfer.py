"""Copies to a device that do not wait for it."""

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. To CUDA, a copy from pageable memory may wait for all queued kernels."""
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device, non_blocking=device.type == "hpu")
