"""The rotation that some kernels apply to the last `R` channels of their output.

`x` is `[..., Dv]`, and `cos_sin`, `[..., R]`, holds the cosines and then the sines.
"""

import torch
from torch import Tensor


def apply_inverse_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    return _with_tail(x, _tail(x, cos_sin) * _turn(cos_sin))


def undo_inverse_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    # Dividing undoes it exactly, even if the table was rounded.
    return _with_tail(x, _tail(x, cos_sin) / _turn(cos_sin))


def _turn(cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    return torch.complex(cos, sin).conj()


def _tail(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Adjacent pairs of the last `R` channels, as complex `[..., R / 2]`."""
    tail = x[..., -cos_sin.shape[-1] :].double()
    return torch.complex(tail[..., 0::2], tail[..., 1::2])


def _with_tail(x: Tensor, pairs: Tensor) -> Tensor:
    tail = torch.view_as_real(pairs).flatten(-2)
    head = x[..., : -tail.shape[-1]].double()
    return torch.cat([head, tail], dim=-1)
