"""Cuts a problem into blocks of heads and rows that are small enough to hold in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.exact.formula import Chunk, ChunkPlace
from vllm_toy.oracle.attention.exact.score_mod import with_score_mod
from vllm_toy.oracle.attention.problem import Cells, Problem

# Elements in one block's logits (32 MiB), and in the keys and values that are widened at once.
_CHUNK_ELEMENTS = 2**22
_WIDENED_ELEMENTS = 2**23


class _ChunkSize(NamedTuple):
    heads: int
    rows: int


class _Vectors(NamedTuple):
    """Float64 queries, keys or values, in which those that were not finite are zero."""

    data: Tensor  # [h, n, D]
    squares: Tensor  # [h, n] squared norms
    non_finite: Tensor  # [h, n]

    def at(self, indices: Tensor) -> "_Vectors":
        """Those at ascending `indices`, without a copy if they are consecutive."""
        first = int(indices[0])
        end = int(indices[-1]) + 1
        pick = slice(first, end) if end - first == len(indices) else indices
        return _Vectors(self.data[:, pick], self.squares[:, pick], self.non_finite[:, pick])


def chunks(problem: Problem, cells: Cells) -> Iterator[Chunk]:
    """Blocks that cover each of `cells` once."""
    size = _chunk_size(problem, cells)
    for head_place in _slices(len(cells.heads), size.heads):
        heads = cells.heads[head_place]
        kv_heads = problem.kv_heads[heads]
        key = _zero_non_finite(_widen(problem.key[cells.batch], kv_heads))
        value = _zero_non_finite(_widen(problem.value[cells.batch], kv_heads))
        for row_place in _slices(len(cells.rows), size.rows):
            part = Cells(cells.batch, heads, cells.rows[row_place])
            chunk = _chunk(problem, part, ChunkPlace(head_place, row_place), key, value)
            yield chunk if problem.score_mod is None else with_score_mod(chunk, problem.score_mod)


def _slices(total: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, total, step)]


def _chunk_size(problem: Problem, cells: Cells) -> _ChunkSize:
    # `width` is about how many keys the rows of a block see together.
    reach = visibility.keys_per_row(problem)
    if problem.key_indices is not None:
        rows = 32
        width = min(problem.num_keys, rows * reach)
    else:
        # Few enough rows that a causal or windowed block skips most of what it cannot see.
        rows = max(16, min(256, _CHUNK_ELEMENTS // reach))
        width = min(problem.num_keys, reach + rows)
    if len(cells.rows) < problem.num_rows:  # A scattered sample reaches further.
        width = problem.num_keys
        rows = max(1, min(rows, _CHUNK_ELEMENTS // width))

    logits_per_head = min(rows, len(cells.rows)) * width
    widened_per_head = problem.num_keys * (problem.head_size + problem.value_size)
    heads = min(_CHUNK_ELEMENTS // logits_per_head, _WIDENED_ELEMENTS // widened_per_head)
    return _ChunkSize(heads=max(1, heads), rows=rows)


def _widen(x: Tensor, heads: Tensor) -> Tensor:
    """Copy these heads of `x`, `[Hkv, S, D]`, to float64."""
    wide = torch.empty(len(heads), *x.shape[1:], dtype=torch.float64, device=x.device)
    for target, head in zip(wide, heads.tolist(), strict=True):
        target.copy_(x[head])
    return wide


def _zero_non_finite(x: Tensor) -> _Vectors:
    """Overwrites `x`, `[h, n, D]`."""
    squares = torch.linalg.vector_norm(x, dim=-1).square_()
    non_finite = ~(squares < 1e200)
    if non_finite.any():
        x[non_finite] = 0
        squares[non_finite] = 0
    return _Vectors(x, squares, non_finite)


def _position_bias(problem: Problem, cells: Cells) -> Tensor | None:
    if problem.alibi_slopes is None:
        return None
    positions = (cells.rows + problem.query_offset).to(problem.device)
    slopes = problem.alibi_slopes[cells.batch, cells.heads, None]
    return (slopes * positions).abs()


def _seen_by_any(hidden: Tensor) -> Tensor:
    """Ascending places, at least one, that include every key not always `hidden`, `[h, r, c]`."""
    seen = (~hidden.all(dim=1).all(dim=0)).nonzero().flatten()
    return seen if len(seen) else seen.new_zeros(1)


def _chunk(
    problem: Problem, cells: Cells, place: ChunkPlace, every_key: _Vectors, every_value: _Vectors
) -> Chunk:
    keys = visibility.candidate_keys(problem, cells)
    hidden, bias = visibility.hidden_and_bias(problem, cells, keys)
    if callable(problem.attn_mask) and hidden is not None:  # Such masks are often sparse.
        seen = _seen_by_any(hidden)
        keys = keys[seen.cpu()]
        hidden = hidden[..., seen]
        bias = None if bias is None else bias[..., seen]
    query = _zero_non_finite(cells.of(problem.query))
    key = every_key.at(keys)
    value = every_value.at(keys)

    non_finite = (key.non_finite | value.non_finite)[:, None]  # [h, 1 or r, c]
    if bias is not None and not bias.sum().isfinite():
        non_finite = non_finite | ~bias.isfinite()
        bias = bias.nan_to_num(0, 0, 0)
    sees_non_finite = query.non_finite
    if non_finite.any():
        seen = non_finite if hidden is None else non_finite & ~hidden
        sees_non_finite |= seen.any(dim=-1)

    num_visible = torch.full_like(sees_non_finite, len(keys), dtype=torch.long)
    if hidden is not None:
        num_visible -= hidden.count_nonzero(dim=-1)
    return Chunk(
        cells=cells,
        place=place,
        keys=keys,
        query=query.data,
        key=key.data,
        value=value.data,
        key_squares=key.squares,
        value_squares=value.squares,
        scale=problem.scale,
        softcap=problem.softcap,
        sinks=None if problem.sinks is None else problem.sinks[cells.heads, None],
        hidden=hidden,
        bias=bias,
        position_bias=_position_bias(problem, cells),
        num_visible=num_visible,
        sees_non_finite=sees_non_finite & (num_visible > 0),
    )
