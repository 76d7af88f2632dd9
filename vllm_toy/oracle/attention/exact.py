"""Step 1: what the call should have computed, in float64.

`Chunk` holds the formula. `chunks` cuts a problem into chunks of heads and rows whose logits fit in
memory, and the `exact_*` functions put their results together. In those, a row that sees NaN or
infinity gives NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention import visibility
from vllm_toy.oracle.attention.problem import Cells, Problem, ScoreFunction
from vllm_toy.oracle.attention.visibility import HIDING_BIAS

# Elements in one chunk's logits (32 MiB), and in the keys and values that are widened at once.
_CHUNK_ELEMENTS = 2**22
_WIDENED_ELEMENTS = 2**23

# The step by which a `score_mod`'s slope is measured: large enough to survive float32.
_NUDGE = 2**-10

INTERMEDIATES = (
    "qk_products",
    "scaled_logits",
    "unmasked_weights",
    "masked_logits",
    "masked_weights",
    "output",
)


class ChunkPlace(NamedTuple):
    """Where a chunk lies among the cells that were asked for, as an index into `[h, r, ...]`."""

    heads: slice
    rows: slice


class Softmax(NamedTuple):
    """A chunk's exact result, with the statistics that the budgets need."""

    weights: Tensor  # [h, r, c]
    output: Tensor  # [h, r, Dv]
    log_sum: Tensor  # [h, r]
    top_logit: Tensor  # [h, r]
    top_key: Tensor  # [h, r, 1]


@dataclass(frozen=True)
class Chunk:
    """Float64 inputs for `h` heads, `r` rows and `c` keys, with non-finite vectors zeroed."""

    cells: Cells
    place: ChunkPlace
    keys: Tensor  # [c] indices
    query: Tensor  # [h, r, D]
    key: Tensor  # [h, c, D]
    value: Tensor  # [h, c, Dv]
    key_squares: Tensor  # [h, c] squared norms
    value_squares: Tensor  # [h, c]
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [h, 1]
    hidden: Tensor | None  # [h or 1, r, c]
    bias: Tensor | None  # [h or 1, r, c]
    position_bias: Tensor | None  # [h, r]: ALiBi's size in kernels that add slope * position
    num_visible: Tensor  # [h, r]
    sees_non_finite: Tensor  # [h, r]: a visible input is NaN or infinite
    score_mod: Callable[[Tensor], Tensor] | None = None  # Of [h, r, c], with a finite result.
    score_gain: Tensor | None = None  # [h, r]: by how much `score_mod` can magnify an error

    @property
    def checkable(self) -> Tensor:
        """The cells, `[h, r]`, that see a key and only finite inputs."""
        return (self.num_visible > 0) & ~self.sees_non_finite

    def products(self) -> Tensor:
        """Scaled and capped products, `[h, r, c]`."""
        return self._cap(self._scaled_products())

    def scores(self) -> Tensor:
        """The logits, `[h, r, c]`, before any bias or mask."""
        return self._modify(self.products())

    def hide(self, logits: Tensor) -> Tensor:
        """Set the logits of hidden keys to minus infinity, in place."""
        if self.hidden is not None:
            logits.masked_fill_(self.hidden, -torch.inf)
        return logits

    def logits(self, scaled_products: Tensor | None = None) -> Tensor:
        """Cap, modify, bias and mask `scaled_products`, `[h, r, c]`, which it overwrites."""
        if scaled_products is None:
            scaled_products = self._scaled_products()
        scores = self._modify(self._cap(scaled_products))
        if self.bias is not None:
            scores.add_(self.bias)
        return self.hide(scores)

    def softmax(self, logits: Tensor | None = None) -> Softmax:
        """Finish attention from `logits`, which it overwrites. An empty row gives zeros."""
        if logits is None:
            logits = self.logits()
        top_logit, top_key = logits.max(dim=-1, keepdim=True)
        top_logit.nan_to_num_(neginf=0)
        weights = logits.sub_(top_logit).exp_()
        # The top key contributes 1, so the clamp changes empty rows alone.
        log_sum = weights.sum(dim=-1).clamp_(min=1).log_()
        top_logit = top_logit[..., 0]
        if self.sinks is not None:
            log_sum = torch.logaddexp(log_sum, self.sinks - top_logit)
        weights.mul_((-log_sum).exp()[..., None])
        return Softmax(
            weights=weights,
            output=weights @ self.value,
            log_sum=log_sum + top_logit,
            top_logit=top_logit,
            top_key=top_key,
        )

    def _scaled_products(self) -> Tensor:
        return (self.query * self.scale) @ self.key.mT

    def _cap(self, products: Tensor) -> Tensor:
        if self.softcap:
            products.div_(self.softcap).tanh_().mul_(self.softcap)
        return products

    def _modify(self, products: Tensor) -> Tensor:
        return products if self.score_mod is None else self.score_mod(products)


class _ChunkSize(NamedTuple):
    heads: int
    rows: int


class _Vectors(NamedTuple):
    """Float64 queries, keys or values, in which those that were not finite are zero."""

    data: Tensor  # [h, n, D]
    squares: Tensor  # [h, n] squared norms
    non_finite: Tensor  # [h, n]

    def at(self, indices: Tensor) -> "_Vectors":
        """The vectors at ascending `indices`, without a copy if those are consecutive."""
        first = int(indices[0])
        end = int(indices[-1]) + 1
        pick = slice(first, end) if end - first == len(indices) else indices
        return _Vectors(self.data[:, pick], self.squares[:, pick], self.non_finite[:, pick])


def chunks(problem: Problem, cells: Cells) -> Iterator[Chunk]:
    """Yield chunks that together cover each of `cells` once."""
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
    # `width` is about how many keys the rows of a chunk see together.
    reach = visibility.keys_per_row(problem)
    if problem.key_indices is not None:
        rows = 32
        width = min(problem.num_keys, rows * reach)
    else:
        # Few enough rows that a causal or windowed chunk skips most of what it cannot see.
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
    """Zero the vectors of `x`, `[h, n, D]`, that are not finite, in place."""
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
    """The ascending indices of the keys that `hidden`, `[h, r, c]`, shows, at least one."""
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


def with_score_mod(chunk: Chunk, score_mod: ScoreFunction) -> Chunk:
    """Add a caller's `score_mod` to a chunk. A score of minus infinity hides its key."""

    def raw(products: Tensor) -> Tensor:
        return score_mod(products, chunk.cells, chunk.keys)

    def finite(products: Tensor) -> Tensor:
        return raw(products).nan_to_num_(0, 0, HIDING_BIAS).clamp_(min=HIDING_BIAS)

    products = chunk.products()
    scores = raw(products)
    hidden = scores <= HIDING_BIAS
    if chunk.hidden is not None:
        hidden |= chunk.hidden
    num_visible = (~hidden).count_nonzero(dim=-1)
    sees_non_finite = chunk.sees_non_finite | (~scores.isfinite() & ~hidden).any(dim=-1)

    # The gentler side, so that a step in the function does not count as a slope.
    rise = raw(products + _NUDGE).sub_(scores).abs_()
    fall = raw(products - _NUDGE).sub_(scores).abs_()
    slope = torch.minimum(rise, fall).div_(_NUDGE).nan_to_num_(0, 0).masked_fill_(hidden, 0)
    return replace(
        chunk,
        hidden=hidden,
        num_visible=num_visible,
        sees_non_finite=sees_non_finite & (num_visible > 0),
        score_mod=finite,
        score_gain=slope.amax(dim=-1).clamp_(min=1),
    )


def exact_logits(problem: Problem, cells: Cells) -> Tensor:
    """The logits, `[h, r, S]`, with minus infinity for hidden keys."""
    result = problem.empty(cells, problem.num_keys).fill_(-torch.inf)
    for chunk in chunks(problem, cells):
        _put_by_key(result, chunk, chunk.logits())
    return result


def exact_weights(problem: Problem, cells: Cells) -> Tensor:
    """The softmax weights, `[h, r, S]`."""
    result = problem.empty(cells, problem.num_keys).zero_()
    for chunk in chunks(problem, cells):
        _put_by_key(result, chunk, chunk.softmax().weights)
    return result


def exact_output(problem: Problem, cells: Cells) -> Tensor:
    """The output, `[h, r, Dv]`."""
    result = problem.empty(cells, problem.value_size)
    for chunk in chunks(problem, cells):
        result[chunk.place] = _nan_if_non_finite(chunk, chunk.softmax().output)
    return result


def intermediate(problem: Problem, name: str) -> Tensor:
    """Compute one of `INTERMEDIATES` in full: `[B, H, L, S]`, or `[B, H, L, Dv]` for the output."""
    unmasked = replace(problem.unmasked(), key_indices=None, alibi_slopes=None, score_mod=None)
    unscaled = replace(unmasked, scale=1.0, softcap=None)
    step, variant = {
        "qk_products": (exact_logits, unscaled),
        "scaled_logits": (exact_logits, unmasked),
        "unmasked_weights": (exact_weights, unmasked),
        "masked_logits": (exact_logits, problem),
        "masked_weights": (exact_weights, problem),
        "output": (exact_output, problem),
    }[name]
    entries = [step(variant, variant.cells(batch)) for batch in range(variant.batch_size)]
    return torch.stack(entries)


def _nan_if_non_finite(chunk: Chunk, part: Tensor) -> Tensor:
    return part.masked_fill_(chunk.sees_non_finite[..., None], torch.nan)


def _put_by_key(result: Tensor, chunk: Chunk, part: Tensor) -> None:
    """Write `part`, `[h, r, c]`, to the columns of the chunk's keys."""
    columns = chunk.keys.to(result.device)
    result[chunk.place].index_copy_(2, columns, _nan_if_non_finite(chunk, part))


def apply_inverse_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate the last `R` channels of `x`, `[..., Dv]`, backwards, as some kernels do to outputs.

    `cos_sin`, `[..., R]`, holds the cosines and then the sines.
    """
    return _with_tail(x, _tail(x, cos_sin) * _turn(cos_sin))


def undo_inverse_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Undo `apply_inverse_rope`. Dividing is exact even if the table was rounded."""
    return _with_tail(x, _tail(x, cos_sin) / _turn(cos_sin))


def _turn(cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    return torch.complex(cos, sin).conj()


def _tail(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Adjacent pairs of the last `R` channels, as complex `[..., R / 2]`."""
    tail = x[..., -cos_sin.shape[-1] :].double()
    return torch.complex(tail[..., 0::2], tail[..., 1::2])


def _with_tail(x: Tensor, pairs: Tensor) -> Tensor:
    tail = torch.view_as_real(pairs).flatten(-2)
    head = x[..., : -tail.shape[-1]].double()
    return torch.cat([head, tail], dim=-1)
