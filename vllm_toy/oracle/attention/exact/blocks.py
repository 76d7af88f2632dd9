"""Attention in float64, one block of heads and rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.attention.exact import visibility
from vllm_toy.oracle.attention.problem import Cells, Problem

# Elements in one block's logits (32 MiB), and in the keys and values that are widened at once.
_BLOCK_ELEMENTS = 2**22
_WIDENED_ELEMENTS = 2**23


class Softmax(NamedTuple):
    weights: Tensor  # [h, r, c]
    output: Tensor  # [h, r, Dv]
    log_sum: Tensor  # [h, r]
    top_logit: Tensor  # [h, r]
    top_key: Tensor  # [h, r, 1]


@dataclass(frozen=True)
class Block:
    """Float64 inputs for `h` heads, `r` rows and `c` keys, with non-finite vectors zeroed."""

    place: tuple[slice, slice]  # Within the cells that were asked for.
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
    poisoned: Tensor  # [h, r]: sees NaN or infinity

    @property
    def checkable(self) -> Tensor:
        return (self.num_visible > 0) & ~self.poisoned

    def scores(self) -> Tensor:
        """Scaled and capped products, before any bias or mask."""
        scores = (self.query * self.scale) @ self.key.mT
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def hide(self, logits: Tensor) -> Tensor:
        return logits if self.hidden is None else logits.masked_fill_(self.hidden, -torch.inf)

    def logits(self) -> Tensor:
        scores = self.scores()
        return self.hide(scores if self.bias is None else scores.add_(self.bias))

    def softmax(self, logits: Tensor | None = None) -> Softmax:
        """Finish attention from `logits`, which it overwrites. An empty row gives zeros."""
        logits = self.logits() if logits is None else logits
        top_logit, top_key = logits.max(dim=-1, keepdim=True)
        top_logit = top_logit.nan_to_num_(neginf=0)
        weights = logits.sub_(top_logit).exp_()
        # The top key contributes 1, so the clamp changes empty rows alone.
        log_sum = weights.sum(dim=-1).clamp_(min=1).log_()
        top_logit = top_logit[..., 0]
        if self.sinks is not None:
            log_sum = torch.logaddexp(log_sum, self.sinks - top_logit)
        weights.mul_((-log_sum).exp()[..., None])
        return Softmax(weights, weights @ self.value, log_sum + top_logit, top_logit, top_key)


def _sanitise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the non-finite vectors of `x`. Return the squared norms and which were bad."""
    squares = torch.linalg.vector_norm(x, dim=-1).square_()
    bad = ~(squares < 1e200)
    if bad.any():
        x[bad], squares[bad] = 0, 0
    return squares, bad


def _widen(x: Tensor, heads: Tensor) -> Tensor:
    wide = torch.empty(len(heads), *x.shape[1:], dtype=torch.float64, device=x.device)
    for target, head in zip(wide, heads.tolist(), strict=True):
        target.copy_(x[head])
    return wide


def _rows_per_block(problem: Problem) -> tuple[int, int]:
    """Rows in a block, and about how many keys they see together."""
    reach = visibility.keys_per_row(problem)
    if problem.key_indices is not None:
        return 32, min(problem.num_keys, 32 * reach)
    # Few enough rows that a causal or windowed block skips most of what it cannot see.
    rows = max(16, min(256, _BLOCK_ELEMENTS // reach))
    return rows, min(problem.num_keys, reach + rows)


def blocks(problem: Problem, cells: Cells) -> Iterator[Block]:
    row_step, width = _rows_per_block(problem)
    per_head = problem.num_keys * (problem.key.shape[3] + problem.value.shape[3])
    if len(cells.rows) < problem.num_rows:  # A scattered sample reaches further.
        width = problem.num_keys
        row_step = max(1, min(row_step, _BLOCK_ELEMENTS // width))
    head_step = max(
        1,
        min(
            _BLOCK_ELEMENTS // (min(row_step, len(cells.rows)) * width),
            _WIDENED_ELEMENTS // per_head,
        ),
    )
    for first_head in range(0, len(cells.heads), head_step):
        head_place = slice(first_head, first_head + head_step)
        heads = cells.heads[head_place]
        key, value = (
            _widen(x[cells.batch], problem.kv_heads[heads]) for x in (problem.key, problem.value)
        )
        (key_squares, bad_key), (value_squares, bad_value) = _sanitise(key), _sanitise(value)
        by_key = (key, value, key_squares, value_squares, bad_key | bad_value)
        for first_row in range(0, len(cells.rows), row_step):
            row_place = slice(first_row, first_row + row_step)
            part = Cells(cells.batch, heads, cells.rows[row_place])
            yield _block(problem, part, (head_place, row_place), by_key)


def _block(
    problem: Problem, cells: Cells, place: tuple[slice, slice], by_key: Sequence[Tensor]
) -> Block:
    keys = visibility.candidate_keys(problem, cells)
    first, last = int(keys[0]), int(keys[-1])
    pick = slice(first, last + 1) if last - first + 1 == len(keys) else keys
    key, value, key_squares, value_squares, bad = (x[:, pick] for x in by_key)
    hidden, bias = visibility.hidden_and_bias(problem, cells, keys)
    query = cells.of(problem.query)
    _, poisoned = _sanitise(query)

    bad = bad[:, None]
    if bias is not None and not bias.sum().isfinite():
        bad, bias = bad | ~bias.isfinite(), bias.nan_to_num(0, 0, 0)
    if bad.any():
        poisoned |= (bad if hidden is None else bad & ~hidden).any(dim=-1)
    num_visible = torch.full_like(poisoned, len(keys), dtype=torch.long)
    if hidden is not None:
        num_visible -= hidden.count_nonzero(dim=-1)
    position_bias = None
    if problem.alibi_slopes is not None:
        positions = (cells.rows + problem.query_offset).to(query.device)
        position_bias = (problem.alibi_slopes[cells.batch, cells.heads, None] * positions).abs()
    return Block(
        place=place,
        keys=keys,
        query=query,
        key=key,
        value=value,
        key_squares=key_squares,
        value_squares=value_squares,
        scale=problem.scale,
        softcap=problem.softcap,
        sinks=None if problem.sinks is None else problem.sinks[cells.heads, None],
        hidden=hidden,
        bias=bias,
        position_bias=position_bias,
        num_visible=num_visible,
        poisoned=poisoned & (num_visible > 0),
    )


def collect(
    problem: Problem, cells: Cells, measure: Callable[[Block], Sequence[Tensor]]
) -> list[Tensor]:
    """Run `measure` on every block and assemble its results, each `[h, r, ...]`."""
    results: list[Tensor] = []
    for block in blocks(problem, cells):
        parts = measure(block)
        results = results or [
            part.new_empty(len(cells.heads), len(cells.rows), *part.shape[2:]) for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            result[block.place] = part
    return results
