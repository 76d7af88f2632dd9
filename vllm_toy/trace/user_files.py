"""Makes sense of a file of tensors that a user saved from one attention call."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.tensors import as_tensor

_TENSOR_KEYWORDS = (
    "sinks",
    "alibi_slopes",
    "seq_lens",
    "key_indices",
    "kv_heads",
    "compressed_key",
    "compressed_value",
    "inverse_rope",
    "rows",
    "cached_key",
    "cached_value",
)
# Compared in lower case.
_SPELLINGS = {
    "query": ("query", "q", "queries", "query_states"),
    "key": ("key", "k", "keys", "key_states"),
    "value": ("value", "v", "values", "value_states"),
    "output": ("output", "o", "out", "attn_output", "attn_out", "result"),
    "attn_mask": ("attn_mask", "mask", "attention_mask"),
    **{name: (name,) for name in _TENSOR_KEYWORDS},
}
_SCALAR_KEYWORDS = ("is_causal", "query_offset", "window", "scale", "softcap", "layout", "dtype")


def tensors_in(contents: Mapping[object, object], path: Path) -> dict[str, Tensor]:
    """Under our names."""
    tensors = {}
    for name, spellings in _SPELLINGS.items():
        found = [
            key for key, x in contents.items() if str(key).lower() in spellings and x is not None
        ]
        if len(found) > 1:
            raise InputError(
                f"{path} holds both {found[0]!r} and {found[1]!r}; keep one as the {name}"
            )
        if found:
            tensors[name] = as_tensor(name, contents[found[0]])
        elif name in ATTENTION_TENSORS:
            held = ", ".join(map(str, list(contents)[:12])) or "nothing"
            raise InputError(
                f"{path} has no {name} (called {', '.join(spellings)}); it holds {held}"
            )
    return tensors


def scalars_in(contents: Mapping[object, object]) -> dict[str, object]:
    scalars = {}
    for name in _SCALAR_KEYWORDS:
        if name in contents:
            value = contents[name]
            scalars[name] = value.tolist() if hasattr(value, "tolist") else value
    return scalars
