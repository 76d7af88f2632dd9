"""Copies chosen tokens of an attention call into buffers that never move.

The choice is an index on the device, so a graph that holds the copies follows a new one without
being captured or compiled again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.ops.portable import to_device

_NO_TOKEN = -1


class Transfer(NamedTuple):
    source: Tensor  # [tokens, width]
    buffer: Tensor  # [room, width]


# Given an ascending index, `[room]`, padded with -1, it copies token `index[i]` of each source to
# row i of its buffer. Rows whose token the source lacks may hold anything.
CopyRows = Callable[[Tensor, Sequence[Transfer]], None]


def copy_with_torch(index: Tensor, transfers: Sequence[Transfer]) -> None:
    """A `CopyRows` in plain ops, which a compiler can trace."""
    for source, buffer in transfers:
        tokens = index.clamp(0, source.shape[0] - 1)
        buffer.copy_(source.index_select(0, tokens))


class Widths(NamedTuple):
    """The number of elements per token in each tensor, over all heads."""

    query: int
    key: int
    value: int
    output: int


class Gather:
    """One layer's buffers, each `[room, width]`."""

    def __init__(
        self, room: int, widths: Widths, dtype: torch.dtype, device: torch.device, copy: CopyRows
    ) -> None:
        def buffer(width: int) -> Tensor:
            return torch.empty(room, width, dtype=dtype, device=device)

        self.query = buffer(widths.query)
        self.key = buffer(widths.key)
        self.value = buffer(widths.value)
        self.output = buffer(widths.output)
        self.copy = copy
        self._index = torch.full((room,), _NO_TOKEN, dtype=torch.int32, device=device)
        self._rows: dict[int, int] = {}  # By token.

    def select(self, wanted: Iterable[slice]) -> None:
        """Choose the tokens that calls copy from now on: each slice that still fits, in order."""
        room = len(self._index)
        chosen: set[int] = set()
        for tokens in wanted:
            if tokens.stop - tokens.start <= room:
                added = set(range(tokens.start, tokens.stop)) - chosen
                if len(chosen) + len(added) <= room:
                    chosen |= added
        if chosen == self._rows.keys():
            return
        self._rows = {}  # In case the upload fails.
        ordered = sorted(chosen)
        padded = ordered + [_NO_TOKEN] * (room - len(ordered))
        index = torch.tensor(padded, dtype=torch.int32, device="cpu")
        self._index.copy_(to_device(index, self._index.device))
        self._rows = {token: row for row, token in enumerate(ordered)}

    def rows(self, tokens: slice) -> slice | None:
        """Where the buffers hold these tokens, unless some were not chosen."""
        first = self._rows.get(tokens.start)
        last = self._rows.get(tokens.stop - 1)
        if first is None or last is None or last - first != tokens.stop - 1 - tokens.start:
            return None
        return slice(first, last + 1)

    def take_inputs(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> None:
        """Copy the chosen tokens of a call's inputs, whose first axis is the tokens."""
        transfers = [_transfer(query, self.query)]
        if key is not None and value is not None:
            transfers += [_transfer(key, self.key), _transfer(value, self.value)]
        self.copy(self._index, transfers)

    def take_output(self, output: Tensor) -> None:
        self.copy(self._index, [_transfer(output, self.output)])


def _transfer(x: Tensor, buffer: Tensor) -> Transfer:
    return Transfer(x.reshape(-1, buffer.shape[1]), buffer)
