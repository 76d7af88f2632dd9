"""Turning what callers pass into torch tensors laid out as `[B, H, L, D]`."""

import numpy as np
import torch

from vllm_toy.errors import InputError

LAYOUTS = ("BHLD", "BLHD", "BLD", "NHD")


def as_tensor(name: str, x: object) -> torch.Tensor:
    """Return `x` as a tensor on CUDA or the CPU. An HPU would turn float64 into float32."""
    if isinstance(x, torch.Tensor):
        return x.detach() if x.is_cuda or x.is_cpu else x.detach().cpu()
    try:
        array = np.asarray(x)
        if array.dtype.name == "bfloat16":  # From JAX or ml_dtypes.
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        # Torch takes only writable arrays in this machine's byte order, without negative strides.
        native = array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, native, ("C", "W")))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a torch tensor or a NumPy array of numbers") from None


def as_float_tensor(name: str, x: object) -> torch.Tensor:
    tensor = as_tensor(name, x)
    if not tensor.is_floating_point():
        raise InputError(f"{name} must hold floating-point numbers, not {tensor.dtype}")
    return tensor


def to_bhld(name: str, x: torch.Tensor, layout: str) -> torch.Tensor:
    if x.ndim != len(layout):
        raise InputError(f"{name} must be [{', '.join(layout)}], not {list(x.shape)}")
    match layout:
        case "BLHD":
            return x.transpose(1, 2)
        case "BLD":
            return x[:, None]
        case "NHD":
            return x.transpose(0, 1)[None]
    return x


def from_bhld(x: torch.Tensor, layout: str) -> torch.Tensor:
    match layout:
        case "BLHD":
            return x.transpose(1, 2)
        case "BLD":
            return x[:, 0]
        case "NHD":
            return x[0].transpose(0, 1)
    return x
