"""What an attention call was meant to compute. docs/checking.md describes each field."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.keywords import (
    count,
    flag,
    indices,
    integer,
    keyword,
    keywords_of,
    number_format,
    positive_real,
    real,
)
from vllm_toy.oracle.tensors import LAYOUTS, as_float_tensor, as_tensor


def _layout(name: str, value: object) -> str:
    letters = "".join(filter(str.isalpha, str(value).upper()))
    if letters not in LAYOUTS:
        raise InputError(f"{name} must be one of {', '.join(LAYOUTS)}, not {value!r}")
    return letters


def _mask(name: str, value: object) -> Tensor:
    mask = as_tensor(name, value)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InputError(
            f"{name} is {mask.dtype}, which is ambiguous: "
            "make it boolean (True = attend) or floating-point (added to the logits)"
        )
    return mask


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """Each field is valid by itself. `build_call` holds them against the tensors' shapes."""

    # The formula.
    layout: str | None = keyword(_layout, None)
    attn_mask: Tensor | None = keyword(_mask, None)  # Broadcasts to [B, H, L, S].
    is_causal: bool = keyword(flag, False)
    query_offset: int | None = keyword(integer, None)  # None: 0, and rows have no positions.
    window: int | None = keyword(count, None)
    scale: float | None = keyword(real, None)
    softcap: float | None = keyword(positive_real, None)
    sinks: Tensor | None = keyword(as_tensor, None)  # [H]
    alibi_slopes: Tensor | None = keyword(as_tensor, None)  # [H] or [B, H]
    seq_lens: Tensor | None = keyword(indices, None)  # [sequences]
    key_indices: Tensor | None = keyword(indices, None)  # [L, topk]
    kv_heads: Tensor | None = keyword(indices, None)  # [H]
    compressed_key: Tensor | None = keyword(as_float_tensor, None)  # Laid out as the key.
    compressed_value: Tensor | None = keyword(as_float_tensor, None)
    inverse_rope: Tensor | None = keyword(as_float_tensor, None)  # [L, R]

    # What a check needs beside it.
    dtype: str | None = keyword(number_format, None)
    max_rows: int | None = keyword(count, None)
    rows: Tensor | None = keyword(indices, None)
    cached_key: Tensor | None = keyword(as_float_tensor, None)  # Shaped as the key.
    cached_value: Tensor | None = keyword(as_float_tensor, None)

    # What only shadow mode knows.
    cache_dtype: str | None = keyword(number_format, None)  # If the cache is float8.
    coarse_by_design: bool = keyword(flag, False)
    # All that a kernel with one query row was told to attend to, in any order.
    listed_key: Tensor | None = keyword(as_float_tensor, None)  # Laid out as the key.
    listed_value: Tensor | None = keyword(as_float_tensor, None)
    listed_positions: Tensor | None = keyword(indices, None)  # Of each among the keys, or -1.


_FIELDS = keywords_of(AttentionSpec)
FORMULA_KEYWORDS = _FIELDS[: _FIELDS.index("dtype")]
CHECK_KEYWORDS = _FIELDS[: _FIELDS.index("cache_dtype")]
