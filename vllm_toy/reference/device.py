"""The device that the reference computes on."""

import torch

from vllm_toy.errors import InputError


def device_named(name: str) -> torch.device:
    """Return the device, or raise `InputError` if it is unknown or absent. It is not started."""
    try:
        device = torch.device(name)
        # Unlike `is_available`, counting leaves a process able to fork an engine.
        count = torch.get_device_module(device).device_count()
    except (RuntimeError, AttributeError):
        raise InputError(
            f"the reference knows no device {name!r}; use cpu, cuda or one such as cuda:1"
        ) from None
    if (device.index or 0) >= count:
        found = f"only {count}" if count else "none"
        raise InputError(f"the reference cannot run on {name}: torch finds {found} of that kind")
    return torch.device("cpu") if device.type == "cpu" else device
