"""Reads what the kernel returned, in the caller's layout."""

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.tensors import as_float_tensor, from_bhld, to_bhld


def read_output(output: object, bhld: tuple[int, ...], layout: str) -> Tensor:
    """The output as `[B, H, L, Dv]`, which has to be the shape `bhld`."""
    output = as_float_tensor("output", output)
    shape = from_bhld(torch.empty(bhld, device="meta"), layout).shape
    if output.shape != shape:
        hint = " (another layout of the same size)" if output.numel() == shape.numel() else ""
        raise InputError(
            f"output must be [{', '.join(layout)}] = {list(shape)}, not {list(output.shape)}{hint}"
        )
    return to_bhld("output", output, layout)


def read_lse(lse: Tensor, bhl: tuple[int, ...], layout: str) -> Tensor:
    """The log-sum-exp as `[B, H, L]`. Of two shapes that fit, FlashAttention's is taken."""
    batch, num_heads, num_rows = bhl
    if lse.shape == bhl:
        return lse
    if layout == "NHD" and lse.shape == (num_heads, num_rows):
        return lse[None]
    like_output = from_bhld(torch.empty(*bhl, 1, device="meta"), layout).shape[:-1]
    if lse.shape == like_output:
        return to_bhld("lse", lse[..., None], layout)[..., 0]
    if num_rows == 1 and lse.shape == (batch, num_heads):
        return lse[..., None]
    usual = f"[H, N] = {[num_heads, num_rows]}" if layout == "NHD" else f"[B, H, L] = {list(bhl)}"
    raise InputError(
        f"lse must be {usual}, or the output's shape without its last axis, not {list(lse.shape)}"
    )
