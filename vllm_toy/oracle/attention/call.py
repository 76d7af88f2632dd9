"""Validates a plain attention call's tensors against its spec, and builds the `Problem`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_float_tensor, from_bhld, to_bhld
from vllm_toy.oracle.attention import flex, visibility
from vllm_toy.oracle.attention.problem import (
    KvScales,
    KvStorage,
    MaskFunction,
    Problem,
    dequantise,
    sample_rows,
)
from vllm_toy.oracle.attention.spec import END, AttentionSpec
from vllm_toy.oracle.finding import Numbering


@dataclass(frozen=True)
class AttentionCall:
    """A problem, with the spec and the layout in which its caller passed the tensors."""

    problem: Problem
    spec: AttentionSpec
    layout: str
    inverse_rope: Tensor | None  # [B, 1, L, R]: cosines, then sines
    # The inputs whose formats the kernel worked in. Scaled keys and values are only stored so.
    operands: tuple[Tensor, ...]

    def like_inputs(self, name: str, x: Tensor) -> Tensor:
        """View `x`, in the caller's layout, as `[B, H, L, D]` on the problem's device."""
        return to_bhld(name, x, self.layout).to(self.problem.query.device)

    def read_output(self, output: object) -> Tensor:
        """The kernel's output, as `[B, H, L, Dv]`."""
        output = read_output(output, self.problem.output_shape, self.layout)
        return output.to(self.problem.device)

    def rows_to_check(self) -> Tensor:
        """The query rows that the spec selects, ascending."""
        return chosen_rows(self.spec, self.problem.seq_lens or (self.problem.num_rows,))


def build_call(
    query: object,
    key: object,
    value: object,
    spec: AttentionSpec,
    numbering: Numbering | None = None,
    storage: KvStorage | None = None,
) -> AttentionCall:
    """Validate torch or NumPy tensors in the spec's layout, and build their call.

    `numbering` says where they lie in a model's tensors. `storage` is given for one sequence of a
    packed or paged call.
    """
    if spec.is_ragged and storage is None:
        raise InputError("a packed or paged call can only be checked as a whole")
    given = {
        "query": as_float_tensor("query", query),
        "key": as_float_tensor("key", key),
        "value": as_float_tensor("value", value),
    }
    default_layout = "BLD" if given["query"].ndim == 3 else "BHLD"
    layout = spec.layout or default_layout
    q, k, v = (to_bhld(name, x, layout) for name, x in given.items())
    require_matching_shapes(q, k, v, given, layout, spec)
    k = k.to(q.device)
    v = v.to(q.device)

    if spec.compressed_key is not None:
        values = spec.compressed_key if spec.compressed_value is None else spec.compressed_value
        k = _followed_by("compressed_key", k, spec.compressed_key, layout)
        v = _followed_by("compressed_value", v, values, layout)
    lacks_key = spec.compressed_value is not None and spec.compressed_key is None
    if lacks_key or k.shape[2] != v.shape[2]:
        raise InputError("compressed_value needs a compressed_key of the same length")

    batch, num_heads, num_rows, head_size = q.shape
    _, num_kv_heads, num_keys, _ = k.shape
    operands: tuple[Tensor, ...] = (q, k, v)
    scales = kv_scales(spec, batch, num_kv_heads, q.device)
    if scales is not None:
        operands = (q, *(x for x in (k, v) if x.element_size() > 1))
        k = dequantise(k, scales.key)
        v = dequantise(v, scales.value)

    first_batch = 0 if storage is None else storage.sequence
    domain = flex.FlexDomain((batch, num_heads, num_rows, num_keys), first_batch, q.device)
    score_mod = None if spec.score_mod is None else flex.score_function(spec.score_mod, domain)
    band = spec.band
    problem = Problem(
        query=q,
        key=k.expand(batch, -1, -1, -1),
        value=v.expand(batch, -1, -1, -1),
        attn_mask=_whole_mask(spec, q, layout, domain),
        mask_name="attn_mask" if spec.mask_mod is None else "mask_mod",
        is_causal=band.is_causal,
        query_offset=num_keys - num_rows if spec.query_offset == END else spec.query_offset or 0,
        window=band.window,
        lookahead=band.lookahead,
        score_mod=score_mod,
        softcap=spec.softcap,
        sinks=per_head("sinks", spec.sinks, (num_heads,), q.device),
        alibi_slopes=per_head("alibi_slopes", spec.alibi_slopes, (batch, num_heads), q.device),
        seq_lens=_seq_lens(spec.seq_lens, num_rows, num_keys),
        key_indices=_key_indices(spec.key_indices, batch, num_rows, num_keys),
        kv_heads=_kv_heads(spec.kv_heads, num_heads, num_kv_heads),
        scale=head_size**-0.5 if spec.scale is None else spec.scale,
        numbering=numbering or Numbering(),
        kv_scales=scales,
        storage=storage,
    )
    return AttentionCall(problem, spec, layout, _inverse_rope(spec.inverse_rope, problem), operands)


def chosen_rows(spec: AttentionSpec, seq_lens: Sequence[int]) -> Tensor:
    """The ascending query rows that `rows` or `max_rows` choose among these sequences."""
    if spec.rows is None:
        return sample_rows(seq_lens, spec.max_rows)
    rows = _on_host(spec.rows).unique()
    num_rows = sum(seq_lens)
    is_in_range = len(rows) > 0 and rows[0] >= 0 and rows[-1] < num_rows
    if spec.max_rows is not None or not is_in_range:
        raise InputError(f"rows must list query rows below {num_rows}, without max_rows")
    return rows


def read_output(output: object, bhld: tuple[int, ...], layout: str) -> Tensor:
    """View the kernel's output as `[B, H, L, Dv]`, and raise unless that shape is `bhld`."""
    output = as_float_tensor("output", output)
    shape = from_bhld(torch.empty(bhld, device="meta"), layout).shape
    if output.shape != shape:
        hint = " (another layout of the same size)" if output.numel() == shape.numel() else ""
        raise InputError(
            f"output must be [{', '.join(layout)}] = {list(shape)}, not {list(output.shape)}{hint}"
        )
    return to_bhld("output", output, layout)


def read_lse(lse: Tensor, bhl: tuple[int, ...], layout: str) -> Tensor:
    """View the log-sum-exp as `[B, H, L]`. Of two shapes that fit, FlashAttention's is taken."""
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


def _on_host(indices: Tensor) -> Tensor:
    return indices.long().cpu()


def _broadcast(name: str, x: Tensor, shape: tuple[int, ...], axes: str) -> Tensor:
    try:
        return x.expand(shape)
    except RuntimeError:
        raise InputError(
            f"{name} is {list(x.shape)}, which does not fit {axes} = {list(shape)}"
        ) from None


def _mask(mask: Tensor | None, query: Tensor, num_keys: int, layout: str) -> Tensor | None:
    if mask is None:
        return None
    mask = mask.to(query.device)
    if layout == "BLD" and mask.ndim == 3:
        mask = mask[:, None]
    is_shared = mask.ndim < 3 or mask.shape[-3] == 1
    mask = _broadcast("attn_mask", mask, (*query.shape[:3], num_keys), "[B, H, L, S]")
    return mask[:, :1] if is_shared else mask


def _whole_mask(
    spec: AttentionSpec, query: Tensor, layout: str, domain: flex.FlexDomain
) -> Tensor | MaskFunction | None:
    """Combine `attn_mask` and `mask_mod`."""
    mask = _mask(spec.attn_mask, query, domain.shape[3], layout)
    if spec.mask_mod is None:
        return mask
    attends = flex.mask_function(spec.mask_mod, domain)
    return attends if mask is None else visibility.narrowed(mask, attends)


def _seq_lens(lengths: Tensor | None, num_rows: int, num_keys: int) -> tuple[int, ...] | None:
    if lengths is None:
        return None
    lengths = _on_host(lengths)
    total = int(lengths.sum())
    if lengths.ndim != 1 or (lengths < 0).any() or not total == num_rows == num_keys:
        raise InputError(
            f"seq_lens must be lengths, not offsets, that add up to both the {num_rows} queries "
            f"and the {num_keys} keys; they add up to {total}"
        )
    return tuple(lengths.tolist())


def _key_indices(picks: Tensor | None, batch: int, num_rows: int, num_keys: int) -> Tensor | None:
    if picks is None:
        return None
    picks = _on_host(picks)
    if picks.ndim < 2 or (picks < -1).any() or (picks >= num_keys).any():
        raise InputError(f"key_indices must be [L, topk], with -1 or a key below {num_keys}")
    return _broadcast("key_indices", picks, (batch, num_rows, picks.shape[-1]), "[B, L, topk]")


def _kv_heads(heads: Tensor | None, num_heads: int, num_kv_heads: int) -> Tensor:
    if heads is None:
        return torch.arange(num_heads) * num_kv_heads // max(num_heads, 1)
    heads = _on_host(heads)
    if heads.shape != (num_heads,) or (heads < 0).any() or (heads >= num_kv_heads).any():
        raise InputError(
            f"kv_heads must give each of {num_heads} heads a KV head below {num_kv_heads}"
        )
    return heads


def per_head(
    name: str, x: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Validate sinks or ALiBi slopes, and broadcast them to `shape` in float64."""
    if x is None:
        return None
    x = x.to(device).double()
    if x.numel() == shape[-1]:
        x = x.flatten()
    if x.isnan().any() or x.isposinf().any():
        raise InputError(f"{name} must be finite")
    return _broadcast(name, x, shape, "one value per head")


def kv_scales(
    spec: AttentionSpec, batch: int, num_kv_heads: int, device: torch.device
) -> KvScales | None:
    """The spec's `k_scale` and `v_scale`, or None if it has neither. A missing one is 1."""
    if spec.k_scale is None and spec.v_scale is None:
        return None
    return KvScales(
        key=_by_head("k_scale", spec.k_scale, batch, num_kv_heads).to(device),
        value=_by_head("v_scale", spec.v_scale, batch, num_kv_heads).to(device),
    )


def _by_head(name: str, scale: Tensor | None, batch: int, num_kv_heads: int) -> Tensor:
    if scale is None:
        return torch.ones(batch, num_kv_heads, dtype=torch.float64)
    scale = scale.double()
    if not (scale.isfinite() & (scale > 0)).all():
        raise InputError(f"{name} must be positive and finite")
    if scale.shape == (batch, num_kv_heads):
        return scale
    if scale.shape == (batch, 1):
        return scale.expand(batch, num_kv_heads)
    if scale.numel() in (1, num_kv_heads) and scale.squeeze().ndim <= 1:
        return scale.flatten().expand(batch, num_kv_heads)
    raise InputError(
        f"{name} is {list(scale.shape)}; it must be one number, one for each of {num_kv_heads} "
        f"KV heads, or [B, KV heads] = {[batch, num_kv_heads]}"
    )


def _inverse_rope(table: Tensor | None, problem: Problem) -> Tensor | None:
    if table is None:
        return None
    batch, _, num_rows, value_size = problem.output_shape
    table = table.to(problem.query.device).double()
    if table.ndim < 2 or table.shape[-1] % 2 or not 0 < table.shape[-1] <= value_size:
        raise InputError(f"inverse_rope must be [L, R] with an even R of at most {value_size}")
    table = _broadcast("inverse_rope", table, (batch, num_rows, table.shape[-1]), "[B, L, R]")
    return table[:, None]


def _followed_by(name: str, x: Tensor, rows: Tensor, layout: str) -> Tensor:
    rows = to_bhld(name, rows, layout).to(x.device)
    if rows.shape[:2] != x.shape[:2] or rows.shape[3] != x.shape[3]:
        raise InputError(f"{name} may differ from the window's rows in length alone")
    return torch.cat([x, rows], dim=2)


def _broken_rule(query: Tensor, key: Tensor, value: Tensor, has_head_map: bool) -> str | None:
    """The first rule on shapes that these `[B, H, L, D]` tensors break, if any."""
    if not query.shape[3] == key.shape[3] > 0:
        return "query and key need the same head size"
    if key.shape[:3] != value.shape[:3]:
        return "key and value need the same batch, heads and length"
    if key.shape[0] not in (1, query.shape[0]):
        return "query and key need the same batch size"
    if not key.shape[1] or (query.shape[1] % key.shape[1] and not has_head_map):
        return "key heads must divide query heads"
    return None


def require_matching_shapes(
    q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Tensor], layout: str, spec: AttentionSpec
) -> None:
    """Raise unless `q`, `k` and `v`, the `given` tensors as `[B, H, L, D]`, fit together."""
    rule = _broken_rule(q, k, v, has_head_map=spec.kv_heads is not None)
    if rule is not None:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items())
        cache = "" if spec.block_table is None else " and [blocks, block_size, kv_heads, D]"
        raise InputError(f"{rule}, but read as [{', '.join(layout)}]{cache} they are {shapes}")


class ListedKeys(NamedTuple):
    """Every key and value that a kernel with one query row was told to attend to, in any order."""

    key: Tensor  # [1, Hkv, n, D]
    value: Tensor  # [1, Hkv, n, Dv]
    positions: Tensor  # [n]: which of the call's keys each stands for, or -1 for none


class CacheContents(NamedTuple):
    """What the caller knows of the kernel's KV cache. This only serves to explain a failure."""

    key: Tensor | None = None  # [B, Hkv, S, D]
    value: Tensor | None = None  # [B, Hkv, S, Dv]
    listing: ListedKeys | None = None


def cache_contents(call: AttentionCall) -> CacheContents:
    """Read the spec's `cached_*` and `listed_*` tensors, dequantised."""
    return CacheContents(
        key=_cached(call, "key", call.spec.cached_key, call.problem.key),
        value=_cached(call, "value", call.spec.cached_value, call.problem.value),
        listing=_listing(call),
    )


def _cached(call: AttentionCall, name: str, given: Tensor | None, history: Tensor) -> Tensor | None:
    if given is None:
        return None
    cached = call.like_inputs(f"cached_{name}", given)
    if cached.shape != history.shape:
        raise InputError(f"cached_{name} must have the shape of {name}")
    return _scaled(call, name, cached)


def _scaled(call: AttentionCall, name: str, x: Tensor) -> Tensor:
    scales = call.problem.kv_scales
    return x if scales is None else dequantise(x, getattr(scales, name))


def _listing(call: AttentionCall) -> ListedKeys | None:
    spec = call.spec
    if spec.listed_key is None or spec.listed_value is None or spec.listed_positions is None:
        return None
    return ListedKeys(
        key=_scaled(call, "key", call.like_inputs("listed_key", spec.listed_key)),
        value=_scaled(call, "value", call.like_inputs("listed_value", spec.listed_value)),
        positions=spec.listed_positions,
    )
