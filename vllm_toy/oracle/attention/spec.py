"""Checks a caller's tensors and keywords, and builds the `Problem`."""

import contextlib
import difflib
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.tensors import as_float_tensor, as_tensor, choose_layout, to_bhld

TENSOR_KEYWORDS = (
    "attn_mask",
    "sinks",
    "alibi_slopes",
    "seq_lens",
    "key_indices",
    "kv_heads",
    "compressed_key",
    "compressed_value",
    "inverse_rope",
)
KEYWORDS = (*TENSOR_KEYWORDS, "is_causal", "query_offset", "window", "scale", "softcap", "layout")


@dataclass(frozen=True)
class Call:
    """A problem, and the frame in which its caller sees the output."""

    problem: Problem
    layout: str
    inverse_rope: torch.Tensor | None  # [B, 1, L, R]: cosines, then sines


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        in_range = abs(number) < 2**62 and (minimum is None or number >= minimum)
        if in_range and not isinstance(value, bool):
            return number
    bound = "" if minimum is None else f" of at least {minimum}"
    raise InputError(f"{name} must be a whole number{bound}, not {value!r}")


def real(name: str, value: Any, positive: bool = False) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(number := float(value)) and (number > 0 or not positive):
            return number
    raise InputError(
        f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r}"
    )


def _broadcast(name: str, x: torch.Tensor, shape: tuple[int, ...], axes: str) -> torch.Tensor:
    try:
        return x.expand(shape)
    except RuntimeError:
        raise InputError(
            f"{name} is {list(x.shape)}, which does not fit {axes} = {list(shape)}"
        ) from None


def _indices(name: str, value: Any) -> torch.Tensor:
    x = as_tensor(name, value)
    if x.numel() and (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool):
        raise InputError(f"{name} must hold whole numbers, not {x.dtype}")
    return x.long().cpu()


def _mask(value: Any, query: torch.Tensor, num_keys: int, layout: str) -> torch.Tensor:
    mask = as_tensor("attn_mask", value).to(query.device)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InputError(
            f"attn_mask is {mask.dtype}, which is ambiguous: "
            "make it boolean (True = attend) or floating-point (added to the logits)"
        )
    if layout == "BLD" and mask.ndim == 3:
        mask = mask[:, None]
    shared = mask.ndim < 3 or mask.shape[-3] == 1
    mask = _broadcast("attn_mask", mask, (*query.shape[:3], num_keys), "[B, H, L, S]")
    return mask[:, :1] if shared else mask


def _seq_lens(value: Any, num_rows: int, num_keys: int) -> tuple[int, ...]:
    lengths = _indices("seq_lens", value)
    if lengths.ndim != 1 or (lengths < 0).any() or not lengths.sum() == num_rows == num_keys:
        raise InputError(
            f"seq_lens must be lengths, not offsets, that add up to both the {num_rows} queries "
            f"and the {num_keys} keys; they add up to {int(lengths.sum())}"
        )
    return tuple(lengths.tolist())


def _key_indices(value: Any, batch: int, num_rows: int, num_keys: int) -> torch.Tensor:
    indices = _indices("key_indices", value)
    if indices.ndim < 2 or ((indices < -1) | (indices >= num_keys)).any():
        raise InputError(f"key_indices must be [L, topk], with -1 or a key below {num_keys}")
    return _broadcast("key_indices", indices, (batch, num_rows, indices.shape[-1]), "[B, L, topk]")


def _kv_heads(value: Any, num_heads: int, num_kv_heads: int) -> torch.Tensor:
    if value is None:
        return torch.arange(num_heads) * num_kv_heads // max(num_heads, 1)
    heads = _indices("kv_heads", value)
    if heads.shape != (num_heads,) or ((heads < 0) | (heads >= num_kv_heads)).any():
        raise InputError(
            f"kv_heads must give each of {num_heads} heads a KV head below {num_kv_heads}"
        )
    return heads


def chosen_rows(problem: Problem, rows: Any, max_rows: Any) -> torch.Tensor:
    if rows is None:
        return problem.sample_rows(None if max_rows is None else integer("max_rows", max_rows, 1))
    rows = _indices("rows", rows).unique()
    if max_rows is not None or not len(rows) or rows[0] < 0 or rows[-1] >= problem.num_rows:
        raise InputError(f"rows must list query rows below {problem.num_rows}, without max_rows")
    return rows


def _per_head(name: str, value: Any, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    x = as_tensor(name, value).to(like.device).double()
    if x.numel() == shape[-1]:
        x = x.flatten()
    if x.isnan().any() or x.isposinf().any():
        raise InputError(f"{name} must be finite")
    return _broadcast(name, x, shape, "one value per head")


def _inverse_rope(value: Any, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    table = as_float_tensor("inverse_rope", value).to(like.device).double()
    if table.ndim < 2 or table.shape[-1] % 2 or not 0 < table.shape[-1] <= shape[3]:
        raise InputError(f"inverse_rope must be [L, R] with an even R of at most {shape[3]}")
    return _broadcast("inverse_rope", table, (shape[0], shape[2], table.shape[-1]), "[B, L, R]")[
        :, None
    ]


def _with_compressed(name: str, x: torch.Tensor, rows: Any, layout: str) -> torch.Tensor:
    rows = to_bhld(name, as_float_tensor(name, rows), layout).to(x.device)
    if rows.shape[:2] != x.shape[:2] or rows.shape[3] != x.shape[3]:
        raise InputError(f"{name} may differ from the window's rows in length alone")
    return torch.cat([x, rows], dim=2)


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise InputError(f"unknown keyword {name!r}; {hint}")


def _inputs(tensors: Mapping[str, torch.Tensor], layout: str, mapped: bool) -> list[torch.Tensor]:
    q, k, v = (to_bhld(name, x, layout) for name, x in tensors.items())
    for fits, rule in (
        (q.shape[3] == k.shape[3] > 0, "query and key need the same head size"),
        (k.shape[:3] == v.shape[:3], "key and value need the same batch, heads and length"),
        (k.shape[0] in (1, q.shape[0]), "query and key need the same batch size"),
        (
            k.shape[1] and (mapped or not q.shape[1] % k.shape[1]),
            "key heads must divide query heads",
        ),
    ):
        if not fits:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
            raise InputError(f"{rule}, but read as [{', '.join(layout)}] they are {shapes}")
    return [q, k.to(q.device), v.to(q.device)]


def parse_call(
    query: Any, key: Any, value: Any, spec: Mapping[str, Any], numbering: Numbering | None = None
) -> Call:
    refuse_unknown(spec, KEYWORDS)
    given = {name: item for name, item in spec.items() if item is not None}
    tensors = {"query": query, "key": key, "value": value}
    tensors = {name: as_float_tensor(name, x) for name, x in tensors.items()}
    layout = choose_layout(given.get("layout"), tensors["query"])
    q, k, v = _inputs(tensors, layout, mapped="kv_heads" in given)
    if "compressed_key" in given:
        rows = given["compressed_key"]
        k = _with_compressed("compressed_key", k, rows, layout)
        v = _with_compressed("compressed_value", v, given.get("compressed_value", rows), layout)
    if k.shape[2] != v.shape[2] or ("compressed_value" in given and "compressed_key" not in given):
        raise InputError("compressed_value needs a compressed_key of the same length")
    if given.get("is_causal", False) not in (True, False):
        raise InputError(f"is_causal must be True or False, not {given['is_causal']!r}")

    (batch, num_heads, num_rows, head_size), num_keys = q.shape, k.shape[2]
    parsers = {
        "attn_mask": lambda x: _mask(x, q, num_keys, layout),
        "is_causal": bool,
        "query_offset": lambda x: integer("query_offset", x),
        "window": lambda x: integer("window", x, minimum=1),
        "softcap": lambda x: real("softcap", x, positive=True),
        "sinks": lambda x: _per_head("sinks", x, (num_heads,), q),
        "alibi_slopes": lambda x: _per_head("alibi_slopes", x, (batch, num_heads), q),
        "seq_lens": lambda x: _seq_lens(x, num_rows, num_keys),
        "key_indices": lambda x: _key_indices(x, batch, num_rows, num_keys),
    }
    fields: dict[str, Any] = {
        name: parse(given[name]) for name, parse in parsers.items() if name in given
    }
    problem = Problem(
        query=q,
        key=k.expand(batch, -1, -1, -1),
        value=v.expand(batch, -1, -1, -1),
        kv_heads=_kv_heads(given.get("kv_heads"), num_heads, k.shape[1]),
        scale=real("scale", given.get("scale", head_size**-0.5)),
        numbering=numbering or Numbering(),
        **fields,
    )
    table = given.get("inverse_rope")
    return Call(
        problem, layout, None if table is None else _inverse_rope(table, problem.output_shape, q)
    )
