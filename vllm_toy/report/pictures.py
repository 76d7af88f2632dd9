"""Recomputes a head's errors and attention weights from kept tensors, small enough for a page."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.oracle.attention.op import ATTENTION, attention_weights, row_ratios
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, ratios_by_head
from vllm_toy.report.view import JsonObject
from vllm_toy.report.wording import short
from vllm_toy.results.heads import HeadCheck, RowSpan

_MAX_ROWS = 128
_MIN_SPANS = 4
# What the page spends on a span of rows, and on a row of weights besides its keys.
_BYTES_PER_SPAN = 80
_BYTES_PER_ROW = 100
_DECADES_OVER_BUDGET = 3


class _Errors(NamedTuple):
    rows: Tensor  # [r]: positions
    ratios: Tensor  # [r]
    worst: int  # An index into both.


@dataclass(frozen=True)
class _PatchGrid:
    """Which patch of one image each row of a vision case is."""

    image: int  # Among those of the call.
    first_row: int  # Before `start`, if the image has a class token.
    start: int  # The row of its first patch.
    rows: int
    columns: int
    order: Tensor  # [patches]: where each stands in the image, counted line by line
    is_assumed: bool  # The case does not state the shape.

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.size

    def patch(self, row: int) -> tuple[int, int] | None:
        """The row and column in the image that a row of the case is, or None for a class token."""
        if not self.start <= row < self.end:
            return None
        return divmod(int(self.order[row - self.start]), self.columns)

    def arranged(self, values: Tensor) -> Tensor:
        """`[patches]` as `[rows, columns]`."""
        return values[self.order.argsort()].reshape(self.rows, self.columns)


def pictures(case: Case, checks: Sequence[HeadCheck], max_bytes: int) -> dict[int, JsonObject]:
    """Draw the heads of these checks of one case. Only attention and RoPE have pictures."""
    if case.op is not ATTENTION and case.op is not ROPE:
        return {}
    grids = _grids_of(case) if checks[0].record.kind == "vision" else []
    if case.op is ATTENTION:
        return {check.head: _of_attention(case, check, grids, max_bytes) for check in checks}
    first = case.numbering or Numbering()
    ratios = ratios_by_head(case)
    rows = first.row + torch.arange(ratios.shape[1])
    found = {}
    for check in checks:
        errors = _as_recorded(rows, ratios[check.head - first.head], check)
        found[check.head] = _of_errors(errors, grids, max_bytes)
    return found


def _of_attention(
    case: Case[AttentionSpec], check: HeadCheck, grids: list[_PatchGrid], max_bytes: int
) -> JsonObject:
    found = row_ratios(case, check.head)
    is_excused = (found.unexcused > 1) & (found.ratios <= 1)
    ratios = found.ratios.where(is_excused, found.unexcused)
    # Once its verdict is settled, a check excuses no more rows.
    if check.ratio > 1 and short(float(ratios.max())) < short(check.ratio):
        ratios = found.unexcused
    errors = _as_recorded(found.positions, ratios, check)
    data = _of_errors(errors, grids, max_bytes)
    if "patchErrors" in data:
        room = 2 * max_bytes // 3
        return data | {"patchWeights": _over_patches(case, check.head, grids, errors, room)}
    return data | {"weights": _over_keys(case, check.head, errors, max_bytes)}


def _as_recorded(rows: Tensor, ratios: Tensor, check: HeadCheck) -> _Errors:
    """Fit errors to their record: no row is worse than it says, and it names the worst."""
    worst = int(ratios.argmax())
    if check.row is not None and check.row in rows:
        worst = rows.tolist().index(check.row)
    return _Errors(rows, ratios.clamp(max=check.ratio), worst)


def _of_errors(errors: _Errors, grids: list[_PatchGrid], max_bytes: int) -> JsonObject:
    worst_row = int(errors.rows[errors.worst])
    data: JsonObject = {"rows": _spans(errors, max_bytes // _BYTES_PER_SPAN), "row": worst_row}
    grid = _grid_at(grids, worst_row)
    if grid is not None:
        data["patchErrors"] = _errors_over_patches(grid, errors, max_bytes // 3)
    return data


def _spread(errors: _Errors, room: int) -> Tensor:
    """Evenly spread positions. The worst is among them."""
    count = max(1, min(_MAX_ROWS, len(errors.rows), room))
    indices = torch.linspace(0, len(errors.rows) - 1, count).round().long()
    nearest = (indices - errors.worst).abs().argmin()
    indices[nearest] = errors.worst
    return errors.rows[indices]


def _spans(errors: _Errors, room: int) -> list[RowSpan]:
    count = max(_MIN_SPANS, min(_MAX_ROWS, room))
    spans = []
    for positions, values in zip(errors.rows.chunk(count), errors.ratios.chunk(count), strict=True):
        worst = short(float(values.max()))
        spans.append(RowSpan(int(positions[0]), int(positions[-1]), worst))
    return spans


def _over_keys(case: Case[AttentionSpec], head: int, errors: _Errors, max_bytes: int) -> JsonObject:
    num_keys = len(case.tensors["key"])
    shown = _spread(errors, max_bytes // (num_keys + _BYTES_PER_ROW))
    keys_per_byte = math.ceil(num_keys / max_bytes)
    weights = attention_weights(case, head, shown).nan_to_num(0)
    top, keys = weights.max(dim=1, keepdim=True)
    pooled = F.max_pool1d(weights[None], keys_per_byte, ceil_mode=True)[0]
    return {
        "rows": shown.tolist(),
        "top": [short(weight) for weight in top.flatten().tolist()],
        "keys": keys.flatten().tolist(),
        "levels": _encode(_shades(pooled / top)),
    }


def _over_patches(
    case: Case[AttentionSpec], head: int, grids: list[_PatchGrid], errors: _Errors, max_bytes: int
) -> list[JsonObject]:
    """Draw the weights of some queries over their own image."""
    largest = max(grid.size for grid in grids)
    shown = _spread(errors, max_bytes // (largest + _BYTES_PER_ROW))
    weights = attention_weights(case, head, shown).nan_to_num(0)
    queries = []
    for row, of_keys in zip(shown.tolist(), weights, strict=True):
        grid = _grid_at(grids, row)
        if grid is None:
            continue
        top, key = of_keys.max(dim=0)
        of_patches = of_keys[grid.start : grid.end]
        query = _bitmap(grid, _shades(of_patches / of_patches.max()), row, max_bytes)
        queries.append(query | {"top": short(float(top)), "key": grid.patch(int(key))})
    return queries


def _errors_over_patches(grid: _PatchGrid, errors: _Errors, max_bytes: int) -> JsonObject:
    """0 is a patch that was not checked, up to 127 is within the budget, and the rest is over."""
    is_inside = (errors.rows >= grid.start) & (errors.rows < grid.end)
    ratios = errors.ratios[is_inside]
    excess = (ratios.log10() / _DECADES_OVER_BUDGET).clamp(max=1)
    levels = torch.zeros(grid.size, dtype=ratios.dtype)
    levels[errors.rows[is_inside] - grid.start] = torch.where(
        ratios > 1, 128 + 127 * excess, 1 + 126 * ratios
    )
    bitmap = _bitmap(grid, levels, int(errors.rows[errors.worst]), max_bytes)
    return bitmap | {"isAssumed": grid.is_assumed}


def _bitmap(grid: _PatchGrid, levels: Tensor, row: int, max_bytes: int) -> JsonObject:
    """Encode `levels`, `[patches]`, with `row` marked. A square of patches may share a byte."""
    pool = math.ceil(math.sqrt(grid.size / max_bytes))
    pooled = F.max_pool2d(grid.arranged(levels)[None], pool, ceil_mode=True)[0]
    return {
        "row": row,
        "image": grid.image,
        "patch": grid.patch(row),
        "size": [grid.rows, grid.columns],
        "pool": pool,
        "levels": _encode(pooled),
    }


def _shades(shares: Tensor) -> Tensor:
    """Turn shares into bytes. The square root keeps small weights visible."""
    return 255 * shares.nan_to_num(0).sqrt()


def _encode(levels: Tensor) -> str:
    return base64.b64encode(levels.round().byte().numpy().tobytes()).decode()


def _grids_of(case: Case) -> list[_PatchGrid]:
    shapes, lengths = _images(case)
    patch_order = case.tensors.get("patch_order")
    is_assumed = case.op is not ROPE and "grids" not in case.tensors
    grids = []
    first_row = 0
    for image, (rows, columns) in enumerate(shapes):
        end = first_row + lengths[image]
        start = end - rows * columns
        if start < end and start - first_row <= 1:
            order = torch.arange(end - start) if patch_order is None else patch_order[start:end]
            grids.append(_PatchGrid(image, first_row, start, rows, columns, order, is_assumed))
        first_row = end
    return grids


def _grid_at(grids: Sequence[_PatchGrid], row: int) -> _PatchGrid | None:
    return next((grid for grid in grids if grid.first_row <= row < grid.end), None)


def _images(case: Case) -> tuple[Sequence[tuple[int, int]], list[int]]:
    """Each image's rows and columns, and its length. Without grids, equal ones count as square."""
    if case.op is ROPE:
        shapes = case.spec.grids or ()
    elif "grids" in case.tensors:
        shapes = case.tensors["grids"].tolist()
    else:
        seq_lens = case.spec.seq_lens
        lengths = [len(case.tensors["key"])] if seq_lens is None else seq_lens.tolist()
        if len(set(lengths)) > 1:
            return (), []
        return [(math.isqrt(length), math.isqrt(length)) for length in lengths], lengths
    return shapes, [rows * columns for rows, columns in shapes]
