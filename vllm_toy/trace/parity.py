"""Which rows every machine keeps for `vllm-toy diff`, and the keys that it files them under."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from vllm_toy.trace.schema import RowKey

_ROWS_PER_IMAGE = 16
_FIRST_TOKENS = 4
_FIRST_GENERATED = 16


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def image_key(pixels: Tensor) -> str:
    """Hash the signs of normalised pixels, which rounding to another dtype keeps."""
    signs = pixels.cpu() > 0
    return digest(signs.numpy().tobytes())


def image_rows(images: Iterable[tuple[str, int]]) -> dict[int, RowKey]:
    """Choose the patches to keep, by packed row. Each image is (key, number of patches)."""
    rows = {}
    start = 0
    for key, length in images:
        patches = torch.linspace(0, length - 1, _ROWS_PER_IMAGE).long()
        for patch in patches.tolist():
            rows[start + patch] = RowKey(source=key, position=patch, prefix=key)
        start += length
    return rows


def token_rows(
    tokens: Sequence[int], prompt_length: int, images: Sequence[str | None], positions: range
) -> dict[int, RowKey]:
    """Choose the tokens to keep, by offset in `positions`. `images` are all its images' keys."""

    def prefix(length: int) -> str:
        inputs = (list(tokens[:length]), list(images))
        return digest(repr(inputs).encode())

    def is_kept(position: int) -> bool:
        near_the_answer = -1 <= position - prompt_length < _FIRST_GENERATED
        is_power_of_two = position.bit_count() == 1
        return position < _FIRST_TOKENS or is_power_of_two or near_the_answer

    kept = [position for position in positions if is_kept(position)]
    source = prefix(prompt_length) if kept else ""
    return {
        position - positions.start: RowKey(source, position, prefix(position + 1))
        for position in kept
    }
