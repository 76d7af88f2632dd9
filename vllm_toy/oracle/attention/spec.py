"""What an attention call was meant to compute. docs/kernels.md describes each field."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import (
    LAYOUTS,
    as_float_tensor,
    as_tensor,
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

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

END: Final = "end"
NO_LIMIT = -1
_ANY_DISTANCE = 2**40
# Any of these splits a call into sequences, each with keys of its own.
RAGGED_KEYWORDS = ("block_table", "cache_seqlens", "cu_seqlens_q", "cu_seqlens_k")

# FlexAttention's functions: of (batch, head, row, key), and of the score and those.
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# Our keywords' names in other libraries, for the hint on an unknown keyword.
OTHER_NAMES = {
    "attn_mask": ("mask", "attention_mask", "attn_bias"),
    "is_causal": ("causal",),
    "scale": ("softmax_scale", "sm_scale", "scaling", "attn_scale"),
    "softcap": ("logit_softcap", "logits_soft_cap", "attn_logit_softcapping", "logit_cap"),
    "window": ("window_size", "sliding_window"),
    "sinks": ("s_aux", "attn_sinks"),
    "cu_seqlens_q": ("cu_seqlens", "cu_seq_q", "query_start_loc"),
    "cu_seqlens_k": ("cu_seqlens", "cu_seq_k", "cu_seqlens_kv"),
    "block_table": ("block_tables", "page_table"),
    "cache_seqlens": ("seqused_k",),
    "mask_mod": ("block_mask",),
    "k_scale": ("k_descale", "key_scale"),
    "v_scale": ("v_descale", "value_scale"),
    "lse": ("softmax_lse", "logsumexp"),
}


class Sides(NamedTuple):
    """The keys that a query sees on each side of its own position, or `NO_LIMIT`."""

    left: int
    right: int


class Band(NamedTuple):
    """A window and causal flag in the form that `Problem` stores them."""

    is_causal: bool
    window: int | None = None
    lookahead: int | None = None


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


def _query_offset(name: str, value: object) -> int | Literal["end"]:
    if not isinstance(value, str):
        return integer(name, value)
    if value != END:
        raise InputError(f"{name} must be a whole number or {END!r}, not {value!r}")
    return END


def _window(name: str, value: object) -> int | Sides:
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        value = value.tolist()
        value = value[0] if len(value) == 1 else value
    if not isinstance(value, list | tuple):
        return count(name, value)
    if len(value) != 2:
        raise InputError(f"{name} must be a whole number or (left, right), not {value!r}")
    return Sides(*(integer(f"each side of {name}", side, minimum=NO_LIMIT) for side in value))


def _softcap(name: str, value: object) -> float | None:
    """Parse a softcap. As in FlashAttention and vLLM's kernels, 0 means none."""
    return None if real(name, value) == 0 else positive_real(name, value)


def _mask_mod(name: str, value: object) -> "MaskMod | BlockMask":
    if callable(value):
        return value
    from torch.nn.attention.flex_attention import BlockMask  # It takes seconds to import.

    if not isinstance(value, BlockMask):
        raise InputError(
            f"{name} must be a function of (b, h, q_idx, kv_idx) or a BlockMask, "
            f"not a {type(value).__name__}"
        )
    return value


def _score_mod(name: str, value: object) -> ScoreMod:
    if not callable(value):
        raise InputError(
            f"{name} must be a function of (score, b, h, q_idx, kv_idx), "
            f"not a {type(value).__name__}"
        )
    return value


def _scales(name: str, value: object) -> Tensor:
    scales = as_tensor(name, value)
    if scales.dtype == torch.bool or scales.is_complex():
        raise InputError(f"{name} must hold real numbers, not {scales.dtype}")
    return scales


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """The keywords of an attention check, parsed. `build_call` validates them against shapes."""

    # The formula.
    layout: str | None = keyword(_layout, None)
    attn_mask: Tensor | None = keyword(_mask, None)  # Broadcasts to [B, H, L, S].
    is_causal: bool = keyword(flag, False)
    # None means `END` in a packed or paged call. In a plain one it means 0, without positions.
    query_offset: int | Literal["end"] | None = keyword(_query_offset, None)
    window: int | Sides | None = keyword(_window, None)
    scale: float | None = keyword(real, None)
    softcap: float | None = keyword(_softcap, None)
    sinks: Tensor | None = keyword(as_tensor, None)  # [H]
    alibi_slopes: Tensor | None = keyword(as_tensor, None)  # [H] or [B, H]
    seq_lens: Tensor | None = keyword(indices, None)  # [sequences]
    key_indices: Tensor | None = keyword(indices, None)  # [L, topk]
    kv_heads: Tensor | None = keyword(indices, None)  # [H]
    compressed_key: Tensor | None = keyword(as_float_tensor, None)  # Laid out as the key.
    compressed_value: Tensor | None = keyword(as_float_tensor, None)
    inverse_rope: Tensor | None = keyword(as_float_tensor, None)  # [L, R]
    cu_seqlens_q: Tensor | None = keyword(indices, None)  # [sequences + 1]
    cu_seqlens_k: Tensor | None = keyword(indices, None)
    block_table: Tensor | None = keyword(indices, None)  # [sequences, max_blocks]
    cache_seqlens: Tensor | None = keyword(indices, None)  # [sequences]
    mask_mod: "MaskMod | BlockMask | None" = keyword(_mask_mod, None)
    score_mod: ScoreMod | None = keyword(_score_mod, None)
    k_scale: Tensor | None = keyword(_scales, None)  # [], [Hkv] or [B, Hkv]
    v_scale: Tensor | None = keyword(_scales, None)

    # How to check, and what else the kernel held or returned.
    dtype: str | None = keyword(number_format, None)
    max_rows: int | None = keyword(count, None)
    rows: Tensor | None = keyword(indices, None)
    cached_key: Tensor | None = keyword(as_float_tensor, None)  # Shaped as the key.
    cached_value: Tensor | None = keyword(as_float_tensor, None)
    lse: Tensor | None = keyword(as_float_tensor, None)  # The kernel's log-sum-exp, [B, H, L].

    # What only shadow mode knows.
    cache_dtype: str | None = keyword(number_format, None)  # If the cache is float8.
    # The keys and values are already quantised as that cache does it, and multiplied back.
    history_is_quantised: bool = keyword(flag, False)
    coarse_by_design: bool = keyword(flag, False)
    # The output may be off by this many of its own roundings, as when it was projected afterwards.
    output_roundings: float | None = keyword(positive_real, None)
    # All that a kernel with one query row was told to attend to, in any order.
    listed_key: Tensor | None = keyword(as_float_tensor, None)  # Laid out as the key.
    listed_value: Tensor | None = keyword(as_float_tensor, None)
    listed_positions: Tensor | None = keyword(indices, None)  # Of each among the keys, or -1.

    @property
    def is_ragged(self) -> bool:
        """Whether the call is packed or paged, so that each sequence has its own keys."""
        return any(getattr(self, name) is not None for name in RAGGED_KEYWORDS)

    @property
    def has_functions(self) -> bool:
        """Whether there is a `mask_mod` or `score_mod`.

        Such a function may index its own tables, so it cannot be tried on other shapes.
        """
        return self.mask_mod is not None or self.score_mod is not None

    @property
    def band(self) -> Band:
        """`is_causal` and `window`, with a (left, right) window reduced to its simplest form."""
        if not isinstance(self.window, tuple):
            return Band(self.is_causal, self.window)
        left, right = self.window
        window = None if left == NO_LIMIT else left + 1
        if self.is_causal or right == 0:
            return Band(True, window)
        if right == left:
            return Band(False, window)
        return Band(False, window, lookahead=_ANY_DISTANCE if right == NO_LIMIT else right)


_FIELDS = keywords_of(AttentionSpec)
FORMULA_KEYWORDS = _FIELDS[: _FIELDS.index("dtype")]
CHECK_KEYWORDS = _FIELDS[: _FIELDS.index("cache_dtype")]
