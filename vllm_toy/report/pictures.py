"""Recomputes a head's errors and attention weights from kept tensors, small enough for a page."""

import base64
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.trace import views
from vllm_toy.trace.cases import Case
from vllm_toy.trace.heads import short

_MAX_ROWS = 128


def _grid(case: Case, row: int, is_vision: bool) -> tuple[int, int, int] | None:
    """The first key, rows and columns of the image that holds `row`, if its shape is known."""
    if "grids" in case.tensors:
        shapes = [
            (rows * columns, rows, columns) for rows, columns in case.tensors["grids"].tolist()
        ]
    elif is_vision:
        lengths = (
            case.tensors["seq_lens"].tolist()
            if "seq_lens" in case.tensors
            else [len(case.tensors["key"])]
        )
        shapes = [(length, math.isqrt(length), math.isqrt(length)) for length in lengths]
    else:
        return None
    start = 0
    for length, rows, columns in shapes:
        if row < (start := start + length):
            # A square grid may follow a class token.
            return (start - rows * columns, rows, columns) if length - rows * columns <= 1 else None
    return None


def _spans(rows: Tensor, ratios: Tensor, limit: int) -> list[list[float]]:
    groups = zip(rows.chunk(limit), ratios.chunk(limit), strict=True)
    return [[int(part[0]), int(part[-1]), short(float(values.max()))] for part, values in groups]


def picture(case: Case, head: int, is_vision: bool, max_bytes: int) -> dict[str, Any]:
    rows, ratios = views.row_ratios(case, head)
    num_keys = len(case.tensors["key"])
    pool = -(-num_keys // max_bytes)
    count = max(1, min(_MAX_ROWS, len(rows), max_bytes // (num_keys + 32)))
    spread = torch.linspace(0, len(rows) - 1, count).round().long()
    worst = int(ratios.argmax())
    spread[(spread - worst).abs().argmin()] = worst
    shown = rows[spread]
    weights = views.attention_weights(case, head, shown).nan_to_num(0)
    weights = F.max_pool1d(weights[None], pool, ceil_mode=True)[0]
    top = weights.amax(dim=1, keepdim=True)
    # The square root keeps small weights visible in a byte.
    levels = (weights / top).nan_to_num(0).sqrt().mul(255).round().byte()
    return {
        "rows": _spans(rows, ratios, max(4, min(_MAX_ROWS, max_bytes // 80))),
        "weights": {
            "rows": shown.tolist(),
            "top": [short(x) for x in top.flatten().tolist()],
            "grids": [_grid(case, row, is_vision) for row in shown.tolist()]
            if pool == 1 and is_vision
            else [],
            "pool": pool,
            "levels": base64.b64encode(levels.numpy().tobytes()).decode(),
        },
    }
