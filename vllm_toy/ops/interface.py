"""The ops' public functions: they check their arguments and hand over to a device module."""

from collections.abc import Sequence
from typing import Protocol

import torch

from vllm_toy.errors import InputError, UnsupportedError
from vllm_toy.ops import cpu, cuda, hpu


class Backend(Protocol):
    """What a device module provides."""

    DESCRIPTION: str
    STATIC_SHAPES: bool  # The device compiles once per shape, so towers pad their images.
    MLP_ROWS: int | None  # Towers give their MLP this many patches at a time.
    MAX_PATCHES: int | None  # Images share a pass through the tower up to this many patches.

    def rotate(
        self, query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        seq_lens: list[int],
        scale: float | None,
    ) -> torch.Tensor: ...


BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda, "hpu": hpu}


def backend_for(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise UnsupportedError(
            f"vllm_toy has no back end for {device.type!r} tensors, only for {', '.join(BACKENDS)}"
        )
    return BACKENDS[device.type]


def precompute_freqs_real_2d(dim: int, height: int, width: int, theta: float) -> torch.Tensor:
    """Return Pixtral's RoPE table, `[height, width, dim]` float32: all cosines, then all sines.

    Rows turn at the even frequencies and columns at the odd ones.
    """
    if dim <= 0 or dim % 4:
        raise InputError(f"2D RoPE needs a head size divisible by 4, not {dim}")
    if height <= 0 or width <= 0 or not theta > 0:
        raise InputError(f"height, width and theta must be positive: {height}, {width}, {theta}")
    # Built on the CPU whatever the default device is: an HPU has no float64.
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / dim
    frequencies = theta**-exponents
    steps = torch.arange(max(height, width), dtype=torch.float64, device="cpu")
    by_row = steps[:height, None, None] * frequencies[0::2]
    by_column = steps[None, :width, None] * frequencies[1::2]
    angles = torch.cat(torch.broadcast_tensors(by_row, by_column), dim=-1)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).float()


def apply_rotary_emb_vit(
    query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, interleaved: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `query` and `key`, each `[..., N, H, D]`, by the table `cos_sin`, `[N, D]`.

    `interleaved` pairs adjacent channels (the Mistral format). Otherwise channel `i` pairs with
    `i + D / 2` (the Hugging Face format). The inputs are left as they are.
    """
    for name, x in (("query", query), ("key", key)):
        if x.ndim < 3 or x.shape[-1] % 2 or cos_sin.shape != (x.shape[-3], x.shape[-1]):
            raise InputError(
                f"{name} must be [..., N, H, D] with an even D, and cos_sin [N, D]; "
                f"got {list(x.shape)} and {list(cos_sin.shape)}"
            )
    return backend_for(query.device).rotate(query, key, cos_sin, interleaved)


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    seq_lens: Sequence[int],
    scale: float | None = None,
) -> torch.Tensor:
    """Attend within each image. Tensors and the result are `[N, H, D]`.

    With `seq_lens=[6, 10]`, patches 0-5 see each other and patches 6-15 see each other. No mask
    or score matrix spans two images. `key` and `value` may have fewer heads than `query`.
    """
    if not (
        query.ndim == key.ndim == value.ndim == 3
        and key.shape[:2] == value.shape[:2]
        and key.shape[::2] == query.shape[::2]
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise InputError(f"query, key and value must be [N, H, D] and agree; got {shapes}")
    lengths = [int(length) for length in seq_lens]
    if sum(lengths) != len(query) or any(length < 0 for length in lengths):
        raise InputError(f"seq_lens {lengths} must be lengths that add up to {len(query)} patches")
    if not len(query):
        return query.new_empty(0, query.shape[1], value.shape[2])
    # Kernels disagree on empty sequences; FusedSDPA returns uninitialised memory.
    lengths = [length for length in lengths if length]
    return backend_for(query.device).attend(query, key, value, lengths, scale)
