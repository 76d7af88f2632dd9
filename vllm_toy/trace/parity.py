"""Which rows every machine keeps for `vllm-toy diff`, and the keys that it files them under."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from vllm_toy.trace.schema import RowKey

_ROWS_PER_IMAGE = 16
_FIRST_GENERATED = 16


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def image_key(pixels: Tensor) -> str:
    """Hash the signs of normalised pixels, which rounding to another dtype keeps."""
    return digest((pixels.cpu() > 0).numpy().tobytes())


def image_rows(images: Iterable[tuple[str, int]]) -> dict[int, RowKey]:
    """By packed row, for images given as (key, number of patches)."""
    rows, start = {}, 0
    for key, length in images:
        for patch in torch.linspace(0, length - 1, _ROWS_PER_IMAGE).long().tolist():
            rows[start + patch] = RowKey(key, patch, key)
        start += length
    return rows


def token_rows(
    tokens: Sequence[int], prompt_length: int, images: Sequence[str | None], positions: range
) -> dict[int, RowKey]:
    """By offset in `positions`. `images` are the keys of all the prompt's images."""

    def prefix(length: int) -> str:
        return digest(repr((list(tokens[:length]), list(images))).encode())

    def is_kept(position: int) -> bool:
        near_the_answer = -1 <= position - prompt_length < _FIRST_GENERATED
        return position < 4 or position.bit_count() == 1 or near_the_answer

    kept = [position for position in positions if is_kept(position)]
    source = prefix(prompt_length) if kept else ""
    return {p - positions.start: RowKey(source, p, prefix(p + 1)) for p in kept}
