"""What a rotary position embedding was meant to compute. docs/checking.md describes each field."""

from dataclasses import dataclass

from vllm_toy.errors import InputError
from vllm_toy.oracle.keywords import flag, integer, keyword, number_format, positive_real
from vllm_toy.oracle.tensors import as_float_tensor, as_tensor

Grid = tuple[int, int]  # Rows and columns of patches.


def _positions(name: str, value: object) -> tuple[float, ...]:
    positions = as_tensor(name, value)
    if positions.ndim != 1:
        raise InputError(f"{name} must be [N], not {list(positions.shape)}")
    return tuple(positions.tolist())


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


@dataclass(frozen=True)
class RopeSpec:
    positions: tuple[float, ...] | None = keyword(_positions, None)  # For 1D RoPE: one per row.
    grids: tuple[Grid, ...] | None = keyword(_grids, None)  # For 2D RoPE: one per packed image.
    theta: float = keyword(positive_real, 10000.0, always_stated=True)
    interleaved: bool = keyword(flag, True, always_stated=True)
    rotary_dim: int | None = keyword(_rotary_dim, None)
    inv_freq: tuple[float, ...] | None = keyword(_frequencies, None)  # Overrides theta and width.
    dtype: str | None = keyword(number_format, None)
