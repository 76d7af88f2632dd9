"""What a rotary position embedding was meant to compute. docs/kernels.md describes it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import (
    as_float_tensor,
    as_tensor,
    count,
    flag,
    indices,
    integer,
    keyword,
    number_format,
    positive_real,
)

Grid = tuple[int, int]  # Rows and columns of patches.
# One for each row, or for M-RoPE three such lists: time, height and width.
Positions = tuple[float, ...] | tuple[tuple[float, ...], ...]

SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope")
MROPE_AXES = ("time", "height", "width")


def as_positions(name: str, value: object) -> Positions:
    """Parse positions, `[N]` or for M-RoPE `[3, N]`, with or without a batch axis of 1."""
    given = as_tensor(name, value)
    # transformers gives a batch dimension, before the last.
    positions = given.squeeze(-2) if given.ndim > 1 else given
    if positions.is_complex() or not positions.isfinite().all():
        raise InputError(f"{name} must be finite real numbers")
    if positions.ndim == 1:
        return tuple(positions.tolist())
    if positions.ndim == 2 and len(positions) == len(MROPE_AXES):
        return tuple(tuple(axis) for axis in positions.tolist())
    raise InputError(f"{name} must be [N], or [3, N] for M-RoPE, not {list(given.shape)}")


def _grids(name: str, value: object) -> tuple[Grid, ...]:
    sizes = as_tensor(name, value)
    has_pairs = sizes.ndim == 2 and sizes.shape[1] == 2
    if not has_pairs or sizes.is_floating_point() or (sizes < 1).any():
        raise InputError(f"{name} must be a list of (rows, columns), not {value!r}")
    return tuple((rows, columns) for rows, columns in sizes.tolist())


def _rotary_dim(name: str, value: object) -> int:
    return integer(name, value, minimum=2)


def _frequencies(name: str, value: object) -> tuple[float, ...]:
    return tuple(as_float_tensor(name, value).flatten().tolist())


def as_scaling(name: str, value: object) -> str:
    if value not in SCALINGS:
        raise InputError(f"the RoPE scaling {value!r} is unknown; known: {', '.join(SCALINGS)}")
    return str(value)


def _factors(name: str, value: object) -> tuple[float, ...]:
    return tuple(positive_real(name, x) for x in as_tensor(name, value).flatten().tolist())


def _sections(name: str, value: object) -> tuple[int, ...]:
    sizes = indices(name, value)
    if sizes.shape != (len(MROPE_AXES),) or (sizes < 0).any():
        raise InputError(f"{name} must be three numbers of pairs, not {value!r}")
    return tuple(sizes.tolist())


@dataclass(frozen=True)
class RopeSpec:
    """The keywords of a RoPE check, parsed. `rotation_of` validates them against shapes."""

    positions: Positions | None = keyword(as_positions, None)  # For a sequence.
    grids: tuple[Grid, ...] | None = keyword(_grids, None)  # For 2D RoPE: one per packed image.
    theta: float = keyword(positive_real, 10000.0, always_stated=True)
    interleaved: bool = keyword(flag, True, always_stated=True)
    rotary_dim: int | None = keyword(_rotary_dim, None)
    inv_freq: tuple[float, ...] | None = keyword(_frequencies, None)  # Overrides theta and width.
    dtype: str | None = keyword(number_format, None)
    # The length that dynamic NTK and LongRoPE adapt to. None: up to the last position.
    seq_len: int | None = keyword(count, None)

    # What only a configuration states. `config.py` fills these in, and `exact.py` uses them.
    scaling: str | None = keyword(as_scaling, None)
    factor: float = keyword(positive_real, 1.0)
    original_length: int = keyword(count, 1)  # The context that the model was first trained on.
    # Llama 3 and YaRN slow down in full the pairs that turn less than `slow_turns` times over the
    # original length, and leave alone those that turn more than `fast_turns` times.
    slow_turns: float = keyword(positive_real, 1.0)
    fast_turns: float = keyword(positive_real, 32.0)
    truncate: bool = keyword(flag, True)  # YaRN's blend begins and ends at whole pairs.
    short_factor: tuple[float, ...] = keyword(_factors, ())  # LongRoPE's, one for each pair.
    long_factor: tuple[float, ...] = keyword(_factors, ())
    attention_factor: float = keyword(positive_real, 1.0)  # Multiplies the rotated channels.
    long_attention_factor: float | None = keyword(positive_real, None)  # If the long one differs.
    mrope_section: tuple[int, ...] | None = keyword(_sections, None)  # Pairs for each axis.
    mrope_interleaved: bool = keyword(flag, False)

    @property
    def coordinates(self) -> Tensor:
        """`positions` as `[N, 1]`, or `[N, 3]` for M-RoPE."""
        return torch.atleast_2d(torch.tensor(self.positions or (), dtype=torch.float64)).T

    @property
    def length(self) -> int:
        """The sequence length that dynamic NTK and LongRoPE adapt to."""
        if self.seq_len is not None:
            return self.seq_len
        coordinates = self.coordinates
        return max(1, int(coordinates.max()) + 1) if coordinates.numel() else 1

    @property
    def uses_long_factors(self) -> bool:
        return self.scaling == "longrope" and self.length > self.original_length
