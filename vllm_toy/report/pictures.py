"""Recomputes a head's errors and attention weights from kept tensors, small enough for a page."""

import base64
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.oracle.attention import views
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.report.json_output import JsonObject, short
from vllm_toy.trace.heads import RowSpan

_MAX_ROWS = 128
_MIN_SPANS = 4
# What the page spends on a span of rows, and on a row of weights besides its keys.
_BYTES_PER_SPAN = 80
_BYTES_PER_ROW = 32


class _Image(NamedTuple):
    length: int  # In keys.
    rows: int
    columns: int


class _Grid(NamedTuple):
    first_key: int
    rows: int
    columns: int


def has_weights(case: Case) -> bool:
    return case.op is ATTENTION


def picture(case: Case[AttentionSpec], head: int, is_vision: bool, max_bytes: int) -> JsonObject:
    rows, ratios = views.row_ratios(case, head)
    num_keys = len(case.tensors["key"])
    shown = rows[_spread(ratios, max_bytes // (num_keys + _BYTES_PER_ROW))]
    keys_per_byte = math.ceil(num_keys / max_bytes)
    weights = views.attention_weights(case, head, shown).nan_to_num(0)
    weights = F.max_pool1d(weights[None], keys_per_byte, ceil_mode=True)[0]
    top = weights.amax(dim=1, keepdim=True)
    grids = []
    if is_vision and keys_per_byte == 1:
        images = _images(case)
        grids = [_grid(images, row) for row in shown.tolist()]
    return {
        "rows": _spans(rows, ratios, max_bytes // _BYTES_PER_SPAN),
        "weights": {
            "rows": shown.tolist(),
            "top": [short(weight) for weight in top.flatten().tolist()],
            "grids": grids,
            "pool": keys_per_byte,
            "levels": _encode(weights / top),
        },
    }


def _spread(ratios: Tensor, room: int) -> Tensor:
    """Evenly spread indices into `ratios`, which is `[rows]`. The worst is among them."""
    count = max(1, min(_MAX_ROWS, len(ratios), room))
    indices = torch.linspace(0, len(ratios) - 1, count).round().long()
    worst = int(ratios.argmax())
    nearest = (indices - worst).abs().argmin()
    indices[nearest] = worst
    return indices


def _spans(rows: Tensor, ratios: Tensor, room: int) -> list[RowSpan]:
    """`rows` and `ratios` are `[rows]`."""
    count = max(_MIN_SPANS, min(_MAX_ROWS, room))
    spans = []
    for positions, values in zip(rows.chunk(count), ratios.chunk(count), strict=True):
        worst = short(float(values.max()))
        spans.append(RowSpan(int(positions[0]), int(positions[-1]), worst))
    return spans


def _encode(shares: Tensor) -> str:
    """A byte for each of `[rows, keys]` numbers between 0 and 1, in base64."""
    # The square root keeps small weights visible in a byte.
    levels = 255 * shares.nan_to_num(0).sqrt()
    data = levels.round().byte().numpy().tobytes()
    return base64.b64encode(data).decode()


def _images(case: Case[AttentionSpec]) -> list[_Image]:
    """Where the case has no grids, its images are taken to be square."""
    if "grids" in case.tensors:
        grids = case.tensors["grids"].tolist()
        return [_Image(rows * columns, rows, columns) for rows, columns in grids]
    seq_lens = case.spec.seq_lens
    lengths = [len(case.tensors["key"])] if seq_lens is None else seq_lens.tolist()
    return [_Image(length, math.isqrt(length), math.isqrt(length)) for length in lengths]


def _grid(images: list[_Image], row: int) -> _Grid | None:
    """That of the image which holds `row`, if its shape is known."""
    end = 0
    for image in images:
        end += image.length
        if row < end:
            patches = image.rows * image.columns
            # A square grid may follow a class token.
            fits = image.length - patches <= 1
            return _Grid(end - patches, image.rows, image.columns) if fits else None
    return None
